#include "fast/rewrite/held_weights.h"

#include <algorithm>

namespace rushlight::fast {
namespace {

// An int32 holds any sum of so many products of two bytes.
constexpr int64_t kMostTerms = INT32_MAX / (UINT8_MAX * UINT8_MAX);

Tensor as_bytes(const Tensor& codes) { return codes.view(is_unsigned(codes.scalar_type()) ? at::kByte : at::kChar); }

const Tensor* constant_input(const Node& node, size_t index, const GraphView& graph) {
  return node.has_input(index) ? graph.constant_tensor(node.inputs[index]) : nullptr;
}

std::optional<ScaledWeights> as_scaled_weights(const Node* node, const GraphView& graph) {
  if (!node || !node->is("DequantizeLinear")) return std::nullopt;
  const Tensor* codes = constant_input(*node, 0, graph);
  const Tensor* scale = float_constant(graph, node->inputs[1]);
  const Tensor* zero_point = constant_input(*node, 2, graph);
  if (!codes || !scale || codes->dim() < 2 || codes->numel() == 0 || !is_integer(codes->scalar_type()) ||
      codes->element_size() != 1 || node->attr<int64_t>("output_dtype", 0) > static_cast<int64_t>(ElementType::kFloat))
    return std::nullopt;
  const bool has_fitting_zero_point = zero_point && zero_point->dtype() == codes->dtype() &&
                                      (zero_point->numel() == 1 || zero_point->sizes() == scale->sizes());
  if (node->has_input(2) && !has_fitting_zero_point) return std::nullopt;
  ScaledWeights weights{as_bytes(*codes), bit_width(codes->scalar_type()),
                        scale->numel() == 1 ? scale->reshape({}) : *scale};
  const Tensor zeros = zero_point ? as_bytes(*zero_point) : at::zeros({}, weights.codes.options());
  weights.zero_point = (zeros.numel() == 1 ? zeros.reshape({}) : zeros).expand_as(weights.scale);
  if (scale->numel() == 1) return weights;
  const auto axis = node->attr<int64_t>("axis", 1);
  if (axis < -codes->dim() || axis >= codes->dim()) return std::nullopt;
  weights.axis = normalize_axis(axis, codes->dim());
  weights.block_size = std::max<int64_t>(node->attr<int64_t>("block_size", 0), 0);
  Ints blocked = codes->sizes().vec();
  blocked[static_cast<size_t>(*weights.axis)] = ceil_div(codes->size(axis), std::max<int64_t>(weights.block_size, 1));
  const bool fits = scale->sizes() == (weights.block_size > 0 ? blocked : Ints{codes->size(axis)});
  return fits ? std::optional(weights) : std::nullopt;
}

const Tensor* as_half_weights(const Node* node, const GraphView& graph) {
  const bool widens = node && node->is("Cast") && node->opset >= 6 &&
                      node->attr<int64_t>("to") == static_cast<int64_t>(ElementType::kFloat) &&
                      is_half(graph.element_type(node->inputs[0]));
  const Tensor* matrix = widens ? graph.constant_tensor(node->inputs[0]) : nullptr;
  return matrix && is_worth_holding(*matrix) ? matrix : nullptr;
}

// A Transpose or a Gather moves the stored elements, and the held node comes after it.
std::optional<Patch> move_stored_weights(const Node& node, const GraphView& graph) {
  const Node* held = graph.producer(node.inputs[0]);
  if (!held || !holds_weights(*held, graph)) return std::nullopt;
  Patch patch{.nodes = {node, *held}};
  if (const auto weights = as_scaled_weights(held, graph); weights && weights->axis) {
    if (!node.is("Transpose") || weights->codes.dim() != 2 || node.attr<Ints>("perm", {1, 0}) != Ints{1, 0})
      return std::nullopt;
    patch.nodes[1].attributes["axis"] = {1 - *weights->axis};
    for (size_t i = 1; i < held->inputs.size(); ++i) {
      if (const Tensor* parameter = constant_input(*held, i, graph); parameter && parameter->dim() == 2)
        patch.nodes[1].inputs[i] = patch.constants.emplace_back(graph.fresh_name(held->inputs[i]), parameter->t()).name;
    }
  }
  patch.nodes[0].inputs[0] = held->inputs[0];
  patch.nodes[0].outputs = {patch.nodes[1].inputs[0] = graph.fresh_name(node.outputs[0])};
  patch.nodes[1].outputs = node.outputs;
  return patch;
}

// A node that no layer has replaced reads floats after all. All such readers share them.
std::optional<Patch> fold_held_weights(const Node& node, const GraphView& graph) {
  Patch patch;
  Names inputs = node.inputs;
  for (std::string& input : inputs) {
    const Node* held = graph.producer(input);
    if (!held || !holds_weights(*held, graph)) continue;
    const std::string name = input + "~(folded)";
    if (!graph.constant(name) && !std::ranges::contains(patch.constants, name, &Constant::name)) {
      std::optional<Patch> folded = evaluated(*held, graph);
      if (!folded) continue;
      patch.constants.push_back({name, std::move(folded->constants.at(0).value)});
    }
    input = name;
  }
  if (inputs == node.inputs) return std::nullopt;
  patch.nodes.emplace_back(node).inputs = std::move(inputs);
  return patch;
}

}  // namespace

ScaledWeights ScaledWeights::transposed() const {
  return {codes.t(), bits, scale.t(), zero_point.t(), axis ? std::optional(1 - *axis) : axis, block_size};
}

bool holds_weights(const Node& node, const GraphView& graph) {
  return has_fused_kernels(graph.target()) && (as_half_weights(&node, graph) || as_scaled_weights(&node, graph)) &&
         !graph.target().registry->is_users(node);
}

bool is_worth_holding(const Tensor& matrix) {
  constexpr int64_t kMostFloatsInCache = 65536;
  return matrix.dim() == 2 && matrix.numel() > kMostFloatsInCache;
}

std::optional<ScaledWeights> scaled_weights(const GraphView& graph, const std::string& value) {
  return as_scaled_weights(graph.producer(value), graph);
}

const Tensor* half_weights(const GraphView& graph, const std::string& value) {
  return as_half_weights(graph.producer(value), graph);
}

std::optional<std::pair<Integers, std::string>> integers_for(const GraphView& graph, const std::string& x,
                                                             const ScaledWeights& weights, int64_t channel_axis) {
  const Node* source = graph.producer(x);
  const auto* input = details_of<Dequantize>(source);
  if (!input || !weights.goes_by(channel_axis) ||
      weights.codes.numel() / weights.codes.size(channel_axis) > kMostTerms ||
      !(weights.scale.abs().max().item<float>() <= kLargestScale))
    return std::nullopt;
  return std::pair(Integers{weights.scale, weights.zero_point, *input}, source->inputs[0]);
}

std::optional<Integers> integers_of(const Node& node, const GraphView& graph, int64_t channel_axis) {
  const Tensor* weights = constant_input(node, 1, graph);
  if (!weights || weights->dim() < 2 || weights->numel() == 0 ||
      (weights->scalar_type() != at::kByte && weights->scalar_type() != at::kChar))
    return std::nullopt;
  const Tensor none = at::zeros({}, weights->options());
  const Tensor* zero_point = node.has_input(3) ? constant_input(node, 3, graph) : &none;
  const bool is_by_channel = zero_point && zero_point->dtype() == weights->dtype() && zero_point->dim() <= 1 &&
                             (zero_point->numel() == 1 || zero_point->numel() == weights->size(channel_axis));
  const auto is_one_number = [](const KnownShape& shape) {
    return shape.rank() == 0 || (shape.rank() == 1 && shape.size(0) == 1);
  };
  if (!is_by_channel || (node.has_input(2) && !is_one_number(graph.shape(node.inputs[2])))) return std::nullopt;
  return Integers{.zero_point = *zero_point, .gives = simd::Output::kIntegers};
}

void add_held_weight_rules(Registry& ops) {
  add_cpu_rule(ops, {"move_stored_weights", Stage::kSimplify, {"Gather", "Transpose"}, move_stored_weights});
  add_cpu_rule(ops, {"fold_held_weights", Stage::kNarrow, {}, fold_held_weights});
}

}  // namespace rushlight::fast
