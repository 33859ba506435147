#include "ops/fast/epilogue.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>

#include "ops/fast/image.h"
#include "ops/fast/pointwise.h"

namespace rushlight::ops::fast {
namespace {

// The fused node that alone makes `value`, if it has an epilogue with no activation yet.
const Node* unactivated_producer(const GraphView& graph, const std::string& value) {
  const Node* node = graph.producer(value);
  if (!node || graph.uses(value) != 1 || node->domain != kDomain) return nullptr;
  const auto has = [&](const char* key) { return node->attributes.contains(key); };
  const bool has_epilogue = has("weights") || node->op_type == "ChannelAffine";
  return has_epilogue && !has("slope") && !has("low") && !has("activation") ? node : nullptr;
}

// The same, if it is a product or a convolution.
const Node* open_producer(const GraphView& graph, const std::string& value) {
  const Node* node = unactivated_producer(graph, value);
  return node && node->attributes.contains("weights") ? node : nullptr;
}

bool is_conv(const Node& node) { return node.op_type.starts_with("Conv"); }

Node continued(const Node& producer, const Node& last) {
  Node node = producer;
  node.outputs = {last.outputs[0]};
  return node;
}

int64_t channel_count(const Node& node) {
  const Tensor weights = tensor_attr(node, "weights");
  if (node.op_type == "ConvTranspose") return element_count({weights.size(1), node.attr<int64_t>("group")});
  return weights.size(is_conv(node) ? 0 : 1);
}

// A constant as one number for each output channel, if it broadcasts that way and leaves the rank alone.
Tensor per_channel(const Tensor* constant, const Node& node) {
  const int64_t rank = is_conv(node) ? tensor_attr(node, "weights").dim() : node.attr<int64_t>("rank", 1);
  const int64_t from_back = is_conv(node) ? rank - 1 : 1;
  const int64_t channels = channel_count(node);
  if (!constant || constant->dim() > rank) return {};
  const bool is_along_channels =
      constant->dim() >= from_back && constant->size(-from_back) == channels && constant->numel() == channels;
  return is_along_channels || constant->numel() == 1 ? constant->reshape({-1}).expand({channels}) : Tensor{};
}

// y * scale + shift, for each channel. Either may be undefined.
Node with_affine(Node node, const Tensor& scale, const Tensor& shift) {
  Tensor bias = tensor_attr(node, "bias");
  bias = bias.defined() ? bias.to(at::kDouble) : at::zeros({channel_count(node)}, at::kDouble);
  if (scale.defined()) {
    const Tensor weights = tensor_attr(node, "weights");
    const Tensor factor = along_axis(scale.to(at::kFloat), node.op_type == "Conv" ? 0 : 1, weights.dim());
    Tensor scaled = allocate(weights.sizes());  // From the pool, where an earlier layer has left its first form.
    node.attributes["weights"] = tensor_attribute(at::mul_out(scaled, weights, factor));
    bias = bias * scale;
  }
  node.attributes["bias"] = tensor_attribute((shift.defined() ? bias + shift : bias).to(at::kFloat));
  return node;
}

// Whether the weights and the bias of each channel stay well inside float's range. A factor of zero or infinity would
// turn other infinities and zeros into NaN. A weight that underflows is lost, which matters unless it is 2^24 times
// smaller than its channel's largest.
bool stays_in_range(const Node& node, const Tensor& scale) {
  constexpr double kLeast = std::numeric_limits<float>::min() * 0x1p24;
  constexpr double kMost = std::numeric_limits<float>::max() / 2;
  const auto is_moderate = [](const Tensor& sizes) { return (sizes >= kLeast) & (sizes <= kMost); };
  const Tensor weights = tensor_attr(node, "weights");
  Ints others = axis_range(0, weights.dim());
  others.erase(others.begin() + (node.op_type == "Conv" ? 0 : 1));
  const Tensor largest = at::maximum(weights.amax(others), -weights.amin(others));
  const Tensor factors = scale.to(at::kDouble).abs();
  Tensor fits = is_moderate(factors) & (is_moderate(largest * factors) | (largest == 0));
  if (const Tensor bias = tensor_attr(node, "bias"); bias.defined()) fits &= bias.abs() * factors <= kMost;
  return fits.all().item<bool>();
}

bool has_exact_weights(const Node& node) {
  const Tensor given = tensor_attr(node, "weights");
  const Tensor weights = given.is_non_overlapping_and_dense() ? given : given.contiguous();
  return std::all_of(floats(weights), floats(weights) + weights.numel(), is_exact_weight);
}

bool can_scale(const Node& node, const Tensor& scale) {
  const bool has_plain_weights = node.op_type == "Conv" || node.op_type == "Linear" ||
                                 (node.op_type == "ConvTranspose" && node.attr<int64_t>("group") == 1);
  // Nine ones times 1/9 are 1, but nine times the rounded 1/9 need not be.
  return has_plain_weights && !node.flag("residual") && scale.defined() && !has_exact_weights(node) &&
         stays_in_range(node, scale);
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
  const Node* producer = open_producer(graph, node.inputs[0]);
  const bool has_channels_second = producer && (is_conv(*producer) || producer->attr<int64_t>("rank", 0) == 2);
  if (has_channels_second && channel_count(*producer) == scale.numel() && can_scale(*producer, scale))
    return Patch::replace_with(with_affine(continued(*producer, node), scale, parameters[1] - parameters[2] * scale));

  if (graph.element_type(node.inputs[0]) != ElementType::kFloat) return std::nullopt;
  const auto floats_of = [](const Tensor& vector) { return tensor_attribute(vector.to(at::kFloat)); };
  return Patch::replace_with(fused_node(
      "ChannelAffine", node, channel_parts(graph, node.inputs[0]),
      {{"mean", floats_of(parameters[2])}, {"scale", floats_of(scale)}, {"bias", floats_of(parameters[1])}}));
}

std::optional<Patch> absorb_arithmetic(const Node& node, const GraphView& graph) {
  if (node.opset < 7 || node.inputs.size() != 2) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const Node* producer = open_producer(graph, node.inputs[side]);
    if (!producer || producer->flag("residual")) continue;
    const std::string& other = node.inputs[1 - side];
    const Tensor constant = per_channel(float_constant(graph, other), *producer);
    Node fused = continued(*producer, node);
    if (node.is("Mul")) {
      if (!can_scale(fused, constant)) continue;
      return Patch::replace_with(with_affine(std::move(fused), constant, {}));
    }
    if (constant.defined()) return Patch::replace_with(with_affine(std::move(fused), {}, constant));
    fused.inputs.push_back(other);
    fused.attributes["residual"] = {int64_t{1}};
    return Patch::replace_with(std::move(fused));
  }
  return std::nullopt;
}

std::optional<Patch> absorb_activation(const Node& node, const GraphView& graph) {
  const Node* producer = unactivated_producer(graph, node.inputs[0]);
  const std::optional<PointwiseOp> op = producer ? as_pointwise(node, graph) : std::nullopt;
  if (!op) return std::nullopt;
  Floats parameters;
  for (const PointwiseOp::Operand& operand : op->operands | std::views::drop(1)) {
    const auto number = operand.value.empty() ? operand.number : scalar_constant(graph, operand.value);
    if (!number || std::isnan(*number)) return std::nullopt;
    parameters.push_back(*number);
  }
  Node fused = continued(*producer, node);
  if (op->name == "Relu" || op->name == "Clip") {
    fused.attributes["low"] = {parameters.empty() ? 0 : parameters[0]};
    fused.attributes["high"] = {parameters.empty() ? HUGE_VALF : parameters[1]};
  } else if (op->name == "PRelu") {
    fused.attributes["slope"] = {parameters[0]};
  } else {
    fused.attributes["activation"] = {op->name};
  }
  return Patch::replace_with(std::move(fused));
}

}  // namespace

Epilogue::Epilogue(const Node& node) : bias_(tensor_attr(node, "bias")), has_residual_(node.flag("residual")) {
  if (bias_.defined()) bias_ = bias_.contiguous();
  steps_.bias = floats(bias_);
  steps_.slope = node.attr("slope", 1.0F);
  steps_.clamps = node.attributes.contains("low");
  steps_.low = node.attr("low", steps_.low);
  steps_.high = node.attr("high", steps_.high);
  steps_.activation = simd::rows().span_op(node.attr<std::string>("activation", ""));
}

Tensor Epilogue::residual_for(const Call& call, const Tensor& y) {
  const Tensor& residual = call.input(call.input_count() - 1).tensor();
  require(residual.scalar_type() == at::kFloat, "a float cannot be added to {}", name_of(residual.scalar_type()));
  if (!at::is_expandable_to(residual.sizes(), y.sizes())) return residual;
  bool same_layout = residual.sizes() == y.sizes();
  for (int64_t axis = 0; same_layout && axis < y.dim(); ++axis)
    same_layout = y.size(axis) == 1 || y.stride(axis) == residual.stride(axis);
  return same_layout ? residual : allocate({y.numel()}).as_strided(y.sizes(), y.strides()).copy_(residual);
}

Tensor Epilogue::activated(const Tensor& sum) const {
  simd::Epilogue rest = steps_;
  rest.bias = nullptr;
  simd::rows().finish(sum.data_ptr<float>(), sum.numel(), rest);
  return sum;
}

void finish_rows(const Tensor& y, int64_t columns, const simd::Epilogue& epilogue) {
  auto* data = y.data_ptr<float>();
  parallel_ranges(y.numel() / columns, columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      simd::rows().finish(data + row * columns, columns, epilogue.at(row * columns, 0));
  });
}

void add_epilogues(Registry& ops) {
  add_cpu_rule(ops, {"lower_batch_normalization", Stage::kLower, {"BatchNormalization"}, lower_batch_normalization});
  add_cpu_rule(ops, {"absorb_arithmetic", Stage::kLower, {"Add", "Sum", "Mul"}, absorb_arithmetic});
  add_cpu_rule(ops, {"absorb_activation",
                     Stage::kLower,
                     {"Relu", "Clip", "LeakyRelu", "PRelu", "Gelu", "HardSwish", "Sigmoid", "Swish", "Tanh"},
                     absorb_activation});
}

}  // namespace rushlight::ops::fast
