// Gathers pointwise nodes into rushlight:Pointwise nodes.
#include <absl/container/flat_hash_map.h>

#include <set>

#include "fast/pointwise.h"
#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

// Each needs a register of 1 KB, and all of those should stay in the first-level cache.
constexpr size_t kMostNodes = 48;

// x^2 and x^3 as products, which are in the table.
std::optional<Patch> expand_small_power(const Node& node, const GraphView& graph) {
  const std::string& x = node.inputs[0];
  const std::optional<float> exponent = scalar_constant(graph, node.inputs[1]);
  if ((exponent != 2.0F && exponent != 3.0F) || graph.element_type(x) != ElementType::kFloat) return std::nullopt;
  const auto product = [&](const std::string& factor, const std::string& output) {
    return Node{"Mul", {factor, x}, {output}, {}, node.name, "", "", "", 14};
  };
  if (exponent == 2.0F) return Patch::replace_with(product(x, node.outputs[0]));
  const std::string square = graph.fresh_name(x);
  return Patch{.nodes = {product(x, square), product(square, node.outputs[0])}};
}

// A model in float16 casts to that type around each normalization. The next node takes floats, so the Cast only rounds.
std::optional<Patch> join_rounding_casts(const Node& node, const GraphView& graph) {
  const Node* first = graph.sole_producer(node.inputs[0], "Cast");
  const bool rounds = first && node.opset >= 6 && graph.element_type(first->inputs[0]) == ElementType::kFloat &&
                      graph.element_type(node.inputs[0]) == ElementType::kFloat16 &&
                      node.attr<int64_t>("to") == std::to_underlying(ElementType::kFloat);
  return rounds ? std::optional(Patch::replace_with(fused_node("RoundToHalf", node, first->inputs))) : std::nullopt;
}

// For each value that pointwise nodes compute from one tensor of bytes and from scalars alone, that tensor.
absl::flat_hash_map<std::string, std::string> find_functions_of_bytes(const Graph& graph, const GraphView& view) {
  absl::flat_hash_map<std::string, std::string> arguments;
  for (const Node& node : graph.nodes) {
    const bool starts = details_of<Dequantize>(&node) != nullptr;
    if (!starts && (arguments.empty() || !as_pointwise(node, view))) continue;
    std::set<std::string> found;
    for (const std::string& input : node.inputs) {
      if (input.empty() || scalar_constant(view, input)) continue;
      found.insert(arguments.contains(input) ? arguments.at(input) : starts ? input : "");
    }
    if (found.size() == 1 && !found.contains("")) arguments[node.outputs[0]] = *found.begin();
  }
  return arguments;
}

// A node joins the group of its readers if they are all in one, so each group has one output: that of its last node.
void group_pointwise_nodes(Graph& graph, const GraphView& view) {
  if (!has_fused_kernels(view.target())) return;
  constexpr size_t kNone = SIZE_MAX;
  absl::flat_hash_map<std::string, size_t> read_by;  // A group goes by the position of its last node.
  for (const ValueInfo& output : graph.outputs) read_by[output.name] = kNone;
  std::vector<std::vector<size_t>> members(graph.nodes.size());
  std::vector<bool> is_grouped(graph.nodes.size());
  // A function from bytes to bytes keeps a group of its own, which becomes a table.
  const auto table_of = [arguments = find_functions_of_bytes(graph, view)](const Node& node) {
    return details_of<Quantize>(&node) && arguments.contains(node.outputs[0]) ? arguments.at(node.outputs[0]) : "";
  };
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    size_t group = kNone;
    if (as_pointwise(node, view) && !view.target().registry->is_users(node)) {
      const auto readers = read_by.find(node.outputs[0]);
      const bool joins = readers != read_by.end() && readers->second != kNone &&
                         members[readers->second].size() < kMostNodes &&
                         (table_of(node).empty() || table_of(node) == table_of(graph.nodes[readers->second]));
      group = joins ? readers->second : i;
      members[group].push_back(i);
      is_grouped[i] = true;
    }
    for (const std::string& input : node.inputs) {
      const auto [entry, is_new] = read_by.emplace(input, group);
      if (entry->second != group) entry->second = kNone;
    }
  }
  std::vector<Node> nodes;
  nodes.reserve(graph.nodes.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (!is_grouped[i]) nodes.push_back(std::move(graph.nodes[i]));
    if (members[i].empty()) continue;
    Node& fused = nodes.emplace_back(fused_node("Pointwise", graph.nodes[i], {}));
    std::vector<Node> group;
    group.reserve(members[i].size());
    for (const size_t member : members[i] | std::views::reverse) group.push_back(std::move(graph.nodes[member]));
    attach_original(fused, std::move(group), view);
    for (ValueInfo& input : std::get<Graph>(fused.attributes["original"].value).inputs)
      input.type.element = view.element_type(input.name);
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

void add_pointwise_rules(Registry& ops) {
  add_cpu_rule(ops, {"expand_small_power", Stage::kLower, {"Pow"}, expand_small_power});
  add_cpu_rule(ops, {"join_rounding_casts", Stage::kFuse, {"Cast"}, join_rounding_casts});
  ops.add(Pass(group_pointwise_nodes));
}

}  // namespace rushlight::fast
