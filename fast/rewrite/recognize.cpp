// Brings activations into the one form that later rules know, from spelled-out and from gated ones.
#include <algorithm>
#include <numbers>

#include "fast/rewrite/patterns.h"

namespace rushlight::fast {
namespace {

// The first opset that has all of the operators below.
constexpr int64_t kOpset = 24;

Patch activation(const std::string& op_type, const std::string& x, const Node& replaced, Attributes attributes = {}) {
  return Patch::replace_with(
      {op_type, {x}, replaced.outputs, std::move(attributes), replaced.name, "", "", "", kOpset});
}

// Whether `value` is 0.044715 * x^3.
bool is_cubic_term(const GraphView& graph, const std::string& value, const std::string& x) {
  const Node* product = graph.sole_producer(value, "Mul");
  if (!product) return false;
  Names factors = factors_of(graph, *product);
  if (std::erase_if(factors, [&](const std::string& factor) { return is_number(graph, factor, 0.044715); }) != 1)
    return false;
  return factors == Names{x, x, x} || (factors.size() == 1 && operand_beside(graph, factors[0], "Pow", 3) == x);
}

// Gelu's attribute "approximate", if `gate` is 1 + erf(x / sqrt 2) or its approximation by tanh.
const char* gelu_form(const GraphView& graph, const std::string& gate, const std::string& x) {
  const std::string curve = operand_beside(graph, gate, "Add", 1);
  const std::string scaled = operand_of(graph, curve, "Erf");
  if (operand_beside(graph, scaled, "Div", std::numbers::sqrt2) == x ||
      operand_beside(graph, scaled, "Mul", 1 / std::numbers::sqrt2) == x)
    return "none";
  const std::string cubic =
      operand_beside(graph, operand_of(graph, curve, "Tanh"), "Mul", std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  const Node* sum = graph.sole_producer(cubic, "Add");
  const auto has_terms = [&](size_t linear) {
    return sum->inputs[linear] == x && is_cubic_term(graph, sum->inputs[1 - linear], x);
  };
  return sum && (has_terms(0) || has_terms(1)) ? "tanh" : nullptr;
}

// x * 0.5 * gate, in any order.
std::optional<Patch> recognize_gelu(const Node& node, const GraphView& graph) {
  Names factors = factors_of(graph, node);
  if (factors.size() != 3 ||
      std::erase_if(factors, [&](const std::string& factor) { return is_number(graph, factor, 0.5); }) != 1)
    return std::nullopt;
  for (const size_t side : {0, 1}) {
    if (const char* form = gelu_form(graph, factors[1 - side], factors[side]))
      return activation("Gelu", factors[side], node, {{"approximate", {std::string(form)}}});
  }
  return std::nullopt;
}

// x * Sigmoid(x) and x * HardSigmoid(x).
std::optional<Patch> recognize_swish(const Node& node, const GraphView& graph) {
  for (const size_t side : {0, 1}) {
    const std::string& x = node.inputs[side];
    if (operand_of(graph, node.inputs[1 - side], "Sigmoid") == x)
      return activation("Swish", x, node, {{"alpha", {1.0F}}});
    const Node* gate = graph.sole_producer(node.inputs[1 - side], "HardSigmoid");
    if (gate && gate->inputs[0] == x && gate->attr<float>("alpha") == 1.0F / 6 && gate->attr<float>("beta") == 0.5F)
      return activation("HardSwish", x, node);
  }
  return std::nullopt;
}

// The activation alone can join the product that computes the gate.
std::optional<Patch> split_gated_unit(const Node& node, const GraphView& graph) {
  if (graph.element_type(node.inputs[0]) != ElementType::kFloat) return std::nullopt;
  const std::string gate = graph.fresh_name(node.inputs[0]);
  Patch patch = activation(node.is("SwiGLU") ? "Swish" : "Gelu", node.inputs[0], node, node.attributes);
  patch.nodes[0].outputs = {gate};
  patch.nodes.push_back(fused_node("Gate", node, {gate, node.inputs[1]}));
  return patch;
}

}  // namespace

void add_recognitions(Registry& ops) {
  add_float_rule(ops, {"recognize_gelu", Stage::kRecognize, {"Mul"}, recognize_gelu});
  add_float_rule(ops, {"recognize_swish", Stage::kRecognize, {"Mul"}, recognize_swish});
  add_cpu_rule(ops, {"split_gated_unit", Stage::kRecognize, {"SwiGLU", "GeGLU"}, split_gated_unit});
}

}  // namespace rushlight::fast
