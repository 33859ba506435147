// What can be said about a model's operators without running it.
#include "runtime/exec/survey.h"

#include <algorithm>
#include <set>

#include "runtime/exec/placement.h"
#include "runtime/graph/prepare.h"
#include "runtime/graph/rewrite_driver.h"
#include "rushlight/plan.h"
#include "rushlight/schema.h"
#include "rushlight/session.h"
#include "support/text.h"

namespace rushlight {
namespace {

void collect_unsupported(const Graph& graph, const Registry& registry, std::set<std::string>& found) {
  for (const Node& node : graph.nodes) {
    for (const Graph* subgraph : node.subgraphs()) collect_unsupported(*subgraph, registry, found);
    // The operators of that domain trust the rewrites that write them.
    if (registry.find(node) && node.domain != "rushlight") continue;
    if (node.domain == "com.microsoft.nchwc") {
      found.insert(
          "those of domain com.microsoft.nchwc, which ONNX Runtime writes for the processor that it runs on. Use the "
          "original model, or save the optimized one with graph_optimization_level ORT_ENABLE_EXTENDED");
      continue;
    }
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

// Attributes that real files carry beyond their operator's, and that cannot change a result.
bool is_harmless(const Node& node, const std::string& key) {
  // A leading underscore marks a tool's own note. The other was a hint about memory in opset 1.
  if (key.starts_with('_') || key == "consumed_inputs") return true;
  // These flags of old opsets outlive them in converted files. Set, they ask for what later opsets always do.
  return (key == "broadcast" || key == "is_test" || key == "spatial") && node.flag(key);
}

void refuse_unknown_attributes(const Graph& graph, const Registry& registry) {
  for (const Node& node : graph.nodes) {
    for (const Graph* subgraph : node.subgraphs()) refuse_unknown_attributes(*subgraph, registry);
    const Operator* op = node.attributes.empty() ? nullptr : registry.find(node);
    if (!op) continue;
    const Schema* schema = find_schema(node);
    if (!op->attributes && !(schema && op->is_built_in)) continue;
    for (const auto& [key, attribute] : node.attributes) {
      const bool is_known = (schema && schema->attribute_kinds.contains(key)) ||
                            (op->attributes && std::ranges::contains(*op->attributes, key));
      if (!is_known && !is_harmless(node, key))
        fail("{}: the operator has no attribute '{}' at opset {}", node.label(), key, node.opset);
    }
  }
}

}  // namespace

void make_runnable(Graph& graph, const Target& target) {
  refuse_unknown_attributes(graph, *target.registry);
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
