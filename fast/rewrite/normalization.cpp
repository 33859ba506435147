// Finds layer and RMS normalization, whether a file names them or spells them out.
#include "fast/rewrite/patterns.h"

namespace rushlight::fast {
namespace {

Patch normalize_node(const Node& replaced, Names inputs, const Normalize& how) {
  inputs.resize(3);
  Node fused = fused_node("Normalize", replaced, std::move(inputs), how);
  fused.attributes = {{"centred", {int64_t{how.centred}}}, {"epsilon", {how.epsilon}}};  // Only to be shown.
  return Patch::replace_with(std::move(fused));
}

// The length of a vector of floats that has one for each element of a row, and is not a single number to broadcast.
std::optional<int64_t> row_length(const GraphView& graph, const std::string& value) {
  const KnownShape& shape = graph.shape(value);
  const bool is_row = graph.element_type(value) == ElementType::kFloat && shape.rank() == 1 && shape.size(0) > 1;
  return is_row ? std::optional(shape.size(0)) : std::nullopt;
}

std::optional<Patch> lower_normalization(const Node& node, const GraphView& graph) {
  if (!node.has_input(0) || !node.has_input(1) || node.has_output(1) || node.has_output(2)) return std::nullopt;
  const std::optional<int64_t> width = row_length(graph, node.inputs[1]);
  if (!width || (node.has_input(2) && row_length(graph, node.inputs[2]) != width) ||
      graph.element_type(node.inputs[0]) != ElementType::kFloat ||
      !is_last_axis(graph, node.inputs[0], node.attr<int64_t>("axis", -1)))
    return std::nullopt;
  return normalize_node(node, node.inputs, {node.is("LayerNormalization"), node.attr("epsilon", 1e-5F)});
}

// The one axis of a ReduceMean that keeps it.
std::optional<int64_t> mean_axis(const Node* mean, const GraphView& graph) {
  if (!mean || !mean->flag("keepdims")) return std::nullopt;
  const Tensor* given = mean->has_input(1) ? graph.constant_tensor(mean->inputs[1]) : nullptr;
  const Ints axes = given ? to_ints(*given) : mean->attr<Ints>("axes", {});
  return axes.size() == 1 ? std::optional(axes[0]) : std::nullopt;
}

// d / sqrt(mean(d^2) + epsilon), or d times the reciprocal of that root, where d is x or x - mean(x).
std::optional<Patch> recognize_normalization(const Node& node, const GraphView& graph) {
  const std::string& deviation = node.inputs[0];
  std::string root_value = node.inputs[1];
  if (node.is("Mul")) {
    const Node* inverse = graph.sole_producer(root_value, "Reciprocal");
    if (!inverse) inverse = graph.sole_producer(root_value, "Div");
    if (!inverse || (inverse->is("Div") && !is_number(graph, inverse->inputs[0], 1))) return std::nullopt;
    root_value = inverse->inputs.back();
  }
  const Node* root = graph.sole_producer(root_value, "Sqrt");
  const Node* sum = root ? graph.sole_producer(root->inputs[0], "Add") : nullptr;
  const std::optional<float> epsilon = sum ? scalar_constant(graph, sum->inputs[1]) : std::nullopt;
  if (!epsilon || node.opset < 7) return std::nullopt;
  const Node* variance = graph.sole_producer(sum->inputs[0], "ReduceMean");
  const std::optional<int64_t> axis = mean_axis(variance, graph);
  if (!axis || !is_last_axis(graph, deviation, *axis)) return std::nullopt;
  const Node* power = graph.sole_producer(variance->inputs[0], "Pow");
  const Node* square = power ? power : graph.sole_producer(variance->inputs[0], "Mul");
  if (!square || square->inputs[0] != deviation ||
      !(power ? is_number(graph, power->inputs[1], 2) : square->inputs[1] == deviation))
    return std::nullopt;

  const Node* difference = graph.producer(deviation);
  const Node* mean =
      difference && difference->is("Sub") ? graph.sole_producer(difference->inputs[1], "ReduceMean") : nullptr;
  const bool centred = mean && mean->inputs[0] == difference->inputs[0] && mean_axis(mean, graph) == axis &&
                       graph.uses(deviation) == (power ? 2U : 3U);
  return normalize_node(node, {centred ? mean->inputs[0] : deviation}, {centred, *epsilon});
}

// A Mul by a constant vector becomes the scale, and then an Add of one the bias.
std::optional<Patch> absorb_affine(const Node& node, const GraphView& graph) {
  const size_t role = node.is("Mul") ? 1 : 2;
  for (const size_t side : {0, 1}) {
    const Node* producer = graph.sole_producer(node.inputs[side], kDomain + ":Normalize");
    const std::string& vector = node.inputs[1 - side];
    if (!producer || producer->has_input(role) || producer->has_input(2) || node.opset < 7) continue;
    const std::optional<int64_t> width = graph.constant(vector) ? row_length(graph, vector) : std::nullopt;
    if (!width || (producer->has_input(1) && row_length(graph, producer->inputs[1]) != width)) continue;
    Node fused = *producer;
    fused.inputs[role] = vector;
    fused.outputs = node.outputs;
    return Patch::replace_with(std::move(fused));
  }
  return std::nullopt;
}

}  // namespace

void add_normalization_rules(Registry& ops) {
  add_float_rule(ops, {"lower_normalization",
                       Stage::kRecognize,
                       {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"},
                       lower_normalization});
  add_float_rule(ops, {"recognize_normalization", Stage::kRecognize, {"Div", "Mul"}, recognize_normalization});
  add_float_rule(ops, {"absorb_affine", Stage::kRecognize, {"Mul", "Add"}, absorb_affine});
}

}  // namespace rushlight::fast
