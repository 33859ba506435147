// What can be said about a model's operators without running it.
#include "runtime/exec/survey.h"

#include <set>

#include "runtime/exec/placement.h"
#include "runtime/graph/prepare.h"
#include "runtime/graph/rewrite_driver.h"
#include "rushlight/plan.h"
#include "rushlight/schema.h"
#include "rushlight/session.h"

namespace rushlight {
namespace {

void collect_unsupported(const Graph& graph, const Registry& registry, std::set<std::string>& found) {
  for (const Node& node : graph.nodes) {
    for (const Graph* subgraph : node.subgraphs()) collect_unsupported(*subgraph, registry, found);
    // The operators of that domain trust the rewrites that write them.
    if (registry.find(node) && node.domain != "rushlight") continue;
    const std::string domain = node.domain.empty() ? "ai.onnx" : node.domain;
    const int64_t newest = newest_opset(node.domain).value_or(INT64_MAX);
    found.insert(node.opset > newest ? text("opset {} of domain {} is newer than {}, the newest that rushlight knows",
                                            node.opset, domain, newest)
                                     : text("{} (domain {}, opset {})", node.op_type, domain, node.opset));
  }
}

Names unsupported_in(const Graph& graph, const Registry& registry) {
  std::set<std::string> found;
  collect_unsupported(graph, registry, found);
  return {found.begin(), found.end()};
}

}  // namespace

void make_runnable(Graph& graph, const Target& target) {
  rewrite(graph, target, Stage::kRequired);
  if (const Names missing = unsupported_in(graph, *target.registry); !missing.empty()) {
    fail("the model needs operators that are not supported:\n  {}", join(missing, "\n  "));
  }
}

Graph plain_graph(Model model, const Registry& registry) {
  Graph graph = prepare(std::move(model));
  make_runnable(graph, {.registry = &registry});
  return graph;
}

Names unsupported_operators(const Model& model, const Registry& registry) {
  return unsupported_in(inline_functions(model), registry);
}

Names host_nodes(const Model& model, const Registry& registry) {
  Names found;
  // A rule that proposes nothing, but is shown each node with the types around it.
  const auto note = [&](const Node& node, const GraphView& graph) -> std::optional<Patch> {
    const Operator* op = registry.find(node);
    for (size_t i = 0; op && i < node.inputs.size(); ++i) {
      const ElementType type = graph.element_type(node.inputs[i]);
      if (!needs_host(op->placement, i, type)) continue;
      found.push_back(op->placement == Placement::kHost ? node.label() : text("{} on {}", node.label(), name_of(type)));
      break;
    }
    return std::nullopt;
  };
  Registry noting = registry;
  noting.add(Rule{"note_host_nodes", Stage::kRequired, {}, note});
  plain_graph(model, noting);
  return found;
}

}  // namespace rushlight
