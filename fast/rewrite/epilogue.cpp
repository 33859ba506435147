// A layer takes in the bias, scale, residual and activation that follow it.
#include <algorithm>
#include <cmath>

#include "fast/pointwise.h"
#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

// The layer that makes `value` for one reader, if it gives floats and has no activation yet.
const Layer* unactivated_layer(const GraphView& graph, const std::string& value) {
  const Layer* layer = graph.uses(value) == 1 ? details_of<Layer>(graph.producer(value)) : nullptr;
  return layer && layer->gives_floats() && !layer->epilogue.activation ? layer : nullptr;
}

// The same, if it is a product or a convolution that has no residual either.
const Layer* open_layer(const GraphView& graph, const std::string& value) {
  const Layer* layer = unactivated_layer(graph, value);
  return layer && !layer->as<ChannelAffine>() && !layer->epilogue.has_residual ? layer : nullptr;
}

// y * scale + shift, for each channel. Either may be undefined.
Layer with_affine(Layer layer, const Tensor& scale, const Tensor& shift) {
  Tensor bias = layer.epilogue.bias;
  bias = bias.defined() ? bias.to(at::kDouble) : at::zeros({layer.channels()}, at::kDouble);
  if (scale.defined()) {
    const Tensor factor = along_axis(scale.to(at::kFloat), layer.channel_axis(), layer.weights.dim());
    Tensor scaled = allocate(layer.weights.sizes());  // From the pool, where an earlier layer has left its first form.
    layer.weights = at::mul_out(scaled, layer.weights, factor);
    bias = bias * scale;
  }
  layer.epilogue.bias = (shift.defined() ? bias + shift : bias).to(at::kFloat);
  return layer;
}

// Whether the weights and the bias of each channel stay well inside float's range. A factor of zero or infinity would
// turn other infinities and zeros into NaN. A weight that underflows is lost, which matters unless it is 2^24 times
// smaller than its channel's largest.
bool stays_in_range(const Layer& layer, const Tensor& scale) {
  constexpr double kLeast = std::numeric_limits<float>::min() * 0x1p24;
  constexpr double kMost = std::numeric_limits<float>::max() / 2;
  const auto is_moderate = [](const Tensor& sizes) { return (sizes >= kLeast) & (sizes <= kMost); };
  const Tensor& weights = layer.weights;
  Ints others = axis_range(0, weights.dim());
  others.erase(others.begin() + layer.channel_axis());
  const Tensor largest = at::maximum(weights.amax(others), -weights.amin(others));
  const Tensor factors = scale.to(at::kDouble).abs();
  Tensor fits = is_moderate(factors) & (is_moderate(largest * factors) | (largest == 0));
  if (const Tensor& bias = layer.epilogue.bias; bias.defined()) fits &= bias.abs() * factors <= kMost;
  return fits.all().item<bool>();
}

bool has_exact_weights(const Layer& layer) {
  const Tensor& given = layer.weights;
  const Tensor weights = given.is_non_overlapping_and_dense() ? given : given.contiguous();
  return std::all_of(floats(weights), floats(weights) + weights.numel(), is_exact_weight);
}

bool can_scale(const Layer& layer, const Tensor& scale) {
  const bool has_plain_weights = layer.weights.scalar_type() == at::kFloat && layer.sharing_channels() == 1;
  // Nine ones times 1/9 are 1, but nine times the rounded 1/9 need not be.
  return has_plain_weights && scale.defined() && !has_exact_weights(layer) && stays_in_range(layer, scale);
}

// Into the weights before it if possible, and else into a node of its own, which reads a concatenation in place.
std::optional<Patch> lower_batch_normalization(const Node& node, const GraphView& graph) {
  if (node.outputs.size() > 1 || node.flag("training_mode")) return std::nullopt;
  Tensors parameters;  // Scale, bias, mean, variance.
  for (const std::string& input : node.inputs | std::views::drop(1)) {
    const Tensor* constant = graph.constant_tensor(input);
    if (!constant || constant->dim() != 1 || constant->numel() == 0) return std::nullopt;
    if (parameters.emplace_back(constant->to(at::kDouble)).numel() != parameters[0].numel()) return std::nullopt;
  }
  const Tensor scale = parameters[0] / (parameters[3] + node.attr<float>("epsilon")).sqrt();
  const Layer* layer = open_layer(graph, node.inputs[0]);
  const bool has_channels_second = layer && (layer->as<Conv>() || least_rank(*layer, graph, node.inputs[0]) == 2);
  if (has_channels_second && layer->channels() == scale.numel() && can_scale(*layer, scale))
    return continued(graph, node.inputs[0], node, with_affine(*layer, scale, parameters[1] - parameters[2] * scale));

  if (graph.element_type(node.inputs[0]) != ElementType::kFloat) return std::nullopt;
  return Patch::replace_with(
      with_layer(fused_node("ChannelAffine", node, channel_parts(graph, node.inputs[0])),
                 {ChannelAffine{parameters[2].to(at::kFloat)}, scale.to(at::kFloat), {parameters[1].to(at::kFloat)}}));
}

std::optional<Patch> absorb_arithmetic(const Node& node, const GraphView& graph) {
  if (node.opset < 7 || node.inputs.size() != 2) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const std::string& value = node.inputs[side];
    const std::string& other = node.inputs[1 - side];
    const Layer* layer = open_layer(graph, value);
    if (!layer) continue;
    const Tensor constant = per_channel(float_constant(graph, other), *layer, graph, value);
    if (node.is("Mul")) {
      if (!can_scale(*layer, constant)) continue;
      return continued(graph, value, node, with_affine(*layer, constant, {}));
    }
    if (constant.defined()) return continued(graph, value, node, with_affine(*layer, {}, constant));
    Layer with_residual = *layer;
    with_residual.epilogue.has_residual = true;
    Patch patch = continued(graph, value, node, std::move(with_residual));
    patch.nodes[0].inputs.push_back(other);
    return patch;
  }
  return std::nullopt;
}

std::optional<Patch> absorb_activation(const Node& node, const GraphView& graph) {
  const Layer* layer = unactivated_layer(graph, node.inputs[0]);
  const std::optional<PointwiseOp> op = layer ? as_pointwise(node, graph) : std::nullopt;
  if (!op) return std::nullopt;
  Activation activation{op->function};
  for (const PointwiseOp::Operand& operand : op->operands | std::views::drop(1)) {
    const auto number = operand.value.empty() ? operand.number : scalar_constant(graph, operand.value);
    if (!number || std::isnan(*number)) return std::nullopt;
    activation.parameters.push_back(*number);
  }
  if (!activation.parameters.empty() && !activation.clamps() && !activation.leaks()) return std::nullopt;
  Layer activated = *layer;
  activated.epilogue.activation = std::move(activation);
  return continued(graph, node.inputs[0], node, std::move(activated));
}

}  // namespace

void add_epilogue_rules(Registry& ops) {
  Names activations;
  for (const simd::PointwiseFunction& function : simd::pointwise_functions()) {
    if (function.role == simd::PointwiseFunction::Role::kActivation) activations.emplace_back(function.name);
  }
  add_cpu_rule(ops, {"lower_batch_normalization", Stage::kLower, {"BatchNormalization"}, lower_batch_normalization});
  add_cpu_rule(ops, {"absorb_arithmetic", Stage::kLower, {"Add", "Sum", "Mul"}, absorb_arithmetic});
  add_cpu_rule(ops, {"absorb_activation", Stage::kLower, std::move(activations), absorb_activation});
}

}  // namespace rushlight::fast
