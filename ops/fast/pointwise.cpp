// Which nodes are pointwise, and gathering them into rushlight:Pointwise nodes.
#include "ops/fast/pointwise.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "ops/fast/patterns.h"
#include "ops/fast/stream.h"

namespace rushlight::ops::fast {
namespace {

constexpr size_t kMostNodes = 48;

bool is_among(const Node& node, const std::set<std::string_view>& names) { return names.contains(node.op_type); }

// The span kernel, and the attributes that it takes as operands.
std::optional<PointwiseOp> translate(const Node& node) {
  static const std::set<std::string_view> kSameName{
      "Abs",       "Add",   "And",      "Ceil",        "Cos",     "Div",
      "Equal",     "Erf",   "Exp",      "Floor",       "Greater", "GreaterOrEqual",
      "HardSwish", "IsNaN", "Less",     "LessOrEqual", "Mul",     "Neg",
      "Not",       "Or",    "PRelu",    "Reciprocal",  "Relu",    "Round",
      "Sigmoid",   "Sin",   "Softsign", "Sqrt",        "Sub",     "Tanh",
      "Where",     "Xor"};
  PointwiseOp op{node.op_type};
  for (const std::string& input : node.inputs) op.operands.push_back({input});
  const auto with = [&](std::string name, const Floats& numbers) {
    op.name = std::move(name);
    for (const float number : numbers) op.operands.push_back({.number = number});
    return op;
  };
  if (is_among(node, kSameName) || ((node.is("Max") || node.is("Min")) && node.inputs.size() == 2)) return op;
  if (node.is("Sum") && node.inputs.size() == 2) return with("Add", {});
  if (node.is("LeakyRelu")) return with("PRelu", {node.attr<float>("alpha")});
  if (node.is("Elu")) return with("Elu", {node.attr<float>("alpha")});
  if (node.is("HardSigmoid")) return with("HardSigmoid", {node.attr<float>("alpha"), node.attr<float>("beta")});
  if (node.is("Swish") && node.attr<float>("alpha") == 1) return op;
  if (node.is("Gelu")) return with(node.choice("approximate", {"none", "tanh"}) == 1 ? "GeluByTanh" : "Gelu", {});
  if (node.is("Cast"))
    return with(node.attr<int64_t>("to") == static_cast<int64_t>(ElementType::kBool) ? "NonZero" : "Identity", {});
  if (!node.is("Clip")) return std::nullopt;
  op.operands.resize(3);
  op.operands[1].number = node.attr("min", -HUGE_VALF);
  op.operands[2].number = node.attr("max", HUGE_VALF);
  return op;
}

// x^2 and x^3 as products, which the span kernels have.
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

// A node joins the group of its readers if they are all in one, so each group has one output: that of its last node.
void group_pointwise_nodes(Graph& graph, const GraphView& view) {
  if (!has_fused_kernels(view.target())) return;
  constexpr size_t kNone = SIZE_MAX;
  absl::flat_hash_map<std::string, size_t> read_by;  // A group goes by the position of its last node.
  for (const ValueInfo& output : graph.outputs) read_by[output.name] = kNone;
  std::vector<std::vector<size_t>> members(graph.nodes.size());
  std::vector<bool> is_grouped(graph.nodes.size());
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    size_t group = kNone;
    if (as_pointwise(node, view) && !view.target().registry->is_users(node)) {
      const auto readers = read_by.find(node.outputs[0]);
      const bool joins =
          readers != read_by.end() && readers->second != kNone && members[readers->second].size() < kMostNodes;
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

std::optional<PointwiseOp> as_pointwise(const Node& node, const TypeOf& type_of) {
  static const std::set<std::string_view> kOnBools{"And", "Not", "Or", "Xor"};
  static const std::set<std::string_view> kTests{"Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"};
  std::optional<PointwiseOp> op = node.domain.empty() && node.opset >= 7 ? translate(node) : std::nullopt;
  if (!op) return op;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const bool takes_bool = is_among(node, kOnBools) || (node.is("Where") && i == 0) || op->name == "Identity";
    if (node.has_input(i) && type_of(node.inputs[i]) != (takes_bool ? ElementType::kBool : ElementType::kFloat))
      return std::nullopt;
  }
  if (op->name == "Identity" && node.attr<int64_t>("to") != static_cast<int64_t>(ElementType::kFloat))
    return std::nullopt;
  if (is_among(node, kOnBools) || is_among(node, kTests) || op->name == "NonZero") op->result = ElementType::kBool;
  return op;
}

void add_pointwise(Registry& ops) {
  add_fused(ops, "Pointwise", [](const Node& node, const Target& target) {
    return or_original(node, target, Stream(node.attr<Graph>("original")));
  });
  add_cpu_rule(ops, {"expand_small_power", Stage::kLower, {"Pow"}, expand_small_power});
  ops.add(Pass(group_pointwise_nodes));
}

}  // namespace rushlight::ops::fast
