#include "runtime/graph/prepare.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <queue>
#include <set>

#include "rushlight/plan.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight {
namespace {

// The names that a graph defines, each with the position of its node.
struct Scope {
  static constexpr size_t kNoNode = SIZE_MAX;

  const Scope* outer = nullptr;
  absl::flat_hash_map<std::string, size_t> definitions;

  bool sees(const std::string& name) const { return definitions.contains(name) || (outer && outer->sees(name)); }
};

Scope define_names(const Graph& graph, const Scope* outer) {
  Scope scope{.outer = outer};
  scope.definitions.reserve(graph.nodes.size());
  for (const ValueInfo& input : graph.inputs) {
    require(scope.definitions.emplace(input.name, Scope::kNoNode).second, "input '{}' is listed twice", input.name);
  }
  for (const Constant& initializer : graph.initializers) scope.definitions.emplace(initializer.name, Scope::kNoNode);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& output : graph.nodes[i].outputs) {
      if (!output.empty() && !scope.definitions.emplace(output, i).second) {
        fail("{}: '{}' is defined twice", graph.nodes[i].label(), output);
      }
    }
  }
  return scope;
}

// Keeps the file's order wherever it is valid.
void sort_nodes(Graph& graph, const Scope& scope) {
  std::vector<size_t> waiting(graph.nodes.size());
  std::vector<std::vector<size_t>> readers(graph.nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& input : graph.nodes[i].inputs) {
      const auto found = scope.definitions.find(input);
      if (found == scope.definitions.end() || found->second == Scope::kNoNode) continue;
      readers[found->second].push_back(i);
      ++waiting[i];
    }
    if (waiting[i] == 0) ready.push(i);
  }
  std::vector<Node> sorted;
  sorted.reserve(graph.nodes.size());
  while (!ready.empty()) {
    const size_t next = ready.top();
    ready.pop();
    sorted.push_back(std::move(graph.nodes[next]));
    for (const size_t reader : readers[next]) {
      if (--waiting[reader] == 0) ready.push(reader);
    }
  }
  for (size_t i = 0; i < waiting.size(); ++i) {
    if (waiting[i] != 0) fail("the graph has a cycle, which {} depends on", graph.nodes[i].label());
  }
  graph.nodes = std::move(sorted);
}

std::set<std::string> close_graph(Graph& graph, const Scope* outer, size_t depth);

// Passes what the node's subgraphs read from outside as extra inputs, the same to each.
void make_captures_explicit(Node& node, const Scope& scope, size_t depth) {
  const std::vector<Graph*> graphs = node.subgraphs();
  std::vector<std::set<std::string>> reads;
  std::set<std::string> captured;
  for (Graph* graph : graphs) {
    // Old files list a subgraph's initializers among its inputs.
    absl::flat_hash_set<std::string> initialized;
    for (const Constant& initializer : graph->initializers) initialized.insert(initializer.name);
    while (!graph->inputs.empty() && initialized.contains(graph->inputs.back().name)) graph->inputs.pop_back();
    reads.push_back(close_graph(*graph, &scope, depth + 1));
    captured.insert(reads.back().begin(), reads.back().end());
  }
  for (const std::string& name : captured) {
    node.inputs.push_back(name);
    // A graph that does not read the value gets no name for it, as it may define that name itself.
    for (size_t i = 0; i < graphs.size(); ++i) graphs[i]->inputs.push_back({reads[i].contains(name) ? name : ""});
  }
  node.captures = captured.size();
}

// Returns the names that the graph reads from enclosing graphs.
std::set<std::string> close_graph(Graph& graph, const Scope* outer, size_t depth) {
  require(depth <= kMaxNesting, "subgraphs nest more than {} deep", kMaxNesting);
  for (const SparseConstant& sparse : std::exchange(graph.sparse_initializers, {})) {
    graph.initializers.push_back({sparse.values.name, sparse.dense()});
  }
  graph.value_info.clear();
  const Scope scope = define_names(graph, outer);
  std::set<std::string> free_names;
  const auto read = [&](const std::string& name) {
    require(scope.sees(name), "'{}' is not an input, an initializer or the output of a node", name);
    if (!scope.definitions.contains(name)) free_names.insert(name);
  };
  for (Node& node : graph.nodes) {
    node.annotations = {};
    in_context([&] { return node.label(); },
               [&] {
                 apply_schema(node);
                 make_captures_explicit(node, scope, depth);
                 for (const std::string& input : node.inputs) {
                   if (!input.empty()) read(input);
                 }
               });
  }
  for (const ValueInfo& output : graph.outputs) read(output.name);
  sort_nodes(graph, scope);
  return free_names;
}

void select_outputs(Graph& graph, const Names& names) {
  absl::flat_hash_map<std::string, Type> declared;
  for (const auto* list : {&graph.outputs, &graph.inputs, &graph.value_info}) {
    for (const ValueInfo& info : *list) declared.emplace(info.name, info.type);
  }
  graph.outputs.clear();
  for (const std::string& name : names) graph.outputs.push_back({name, declared[name]});
}

}  // namespace

Graph prepare(Model model, const Names& outputs) {
  Graph graph = inline_functions(std::move(model));
  if (!outputs.empty()) select_outputs(graph, outputs);
  close_graph(graph, nullptr, 0);
  return graph;
}

void make_captures_implicit(Node& node) {
  for (Graph* graph : node.subgraphs()) {
    for (size_t i = 0; i < node.captures; ++i) {
      const std::string inner = graph->inputs.back().name;
      const std::string& outer = node.inputs[node.inputs.size() - 1 - i];
      graph->inputs.pop_back();
      if (!inner.empty() && inner != outer) graph->nodes.push_back({"Identity", {outer}, {inner}});
    }
    for (Node& inner : graph->nodes) make_captures_implicit(inner);
  }
  node.inputs.resize(node.inputs.size() - std::exchange(node.captures, 0));
}

void prune(Graph& graph) {
  absl::flat_hash_set<std::string> needed;
  for (const ValueInfo& output : graph.outputs) needed.insert(output.name);
  const auto is_needed = [&](const std::string& name) { return !name.empty() && needed.contains(name); };
  for (Node& node : graph.nodes | std::views::reverse) {
    if (std::ranges::none_of(node.outputs, is_needed)) node.outputs.clear();
    // No earlier node defines these, so the set stays as small as the graph is wide.
    for (const std::string& output : node.outputs) needed.erase(output);
    if (!node.outputs.empty()) needed.insert(node.inputs.begin(), node.inputs.end());
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); });
  std::erase_if(graph.initializers, [&](const Constant& initializer) { return !is_needed(initializer.name); });
}

}  // namespace rushlight
