// Convolutions with constant weights become layers, and a depthwise one is chained to its neighbours.
#include <algorithm>

#include "fast/rewrite/held_weights.h"
#include "kernels/conv/kind.h"

namespace rushlight::fast {
namespace {

using Kind = ConvolutionKind;

// A chain reads its weights once for each row of the image, so they must stay in the second-level cache.
constexpr int64_t kMostChainedWeights = 64 << 10;

bool all_are(const Node& node, std::string_view key, int64_t value) {
  const Ints values = node.attr<Ints>(key, {});
  return std::ranges::count(values, value) == std::ssize(values);
}

// `bias` may be empty.
std::optional<Patch> convolving(const Node& node, const GraphView& graph, Names inputs, const Tensor& weights,
                                const std::string& bias, const std::optional<Integers>& integers = std::nullopt) {
  if (weights.dim() < 3 || weights.dim() > (integers ? 4 : 5) || weights.numel() == 0) return std::nullopt;
  const Conv conv{Convolution(node), node.is("ConvTranspose"), all_are(node, "strides", 1) && all_are(node, "pads", 0),
                  !all_are(node, "dilations", 1)};
  Layer layer{conv, weights, {}, integers};
  if (integers && weights.size(0) % conv.convolution.groups != 0) return std::nullopt;
  if (!bias.empty()) {
    const Tensor* constant = float_constant(graph, bias);
    if (!constant || constant->numel() != layer.channels()) return std::nullopt;
    layer.epilogue.bias = constant->flatten();
  }
  Node fused = fused_node(integers ? "QuantizedConv" : node.op_type, node, std::move(inputs));
  fused.attributes = node.attributes;  // Only to be shown.
  return Patch::replace_with(with_layer(std::move(fused), std::move(layer)));
}

std::string third_input(const Node& node) { return node.has_input(2) ? node.inputs[2] : ""; }

std::optional<Patch> lower_conv(const Node& node, const GraphView& graph) {
  const Tensor* weights = float_constant(graph, node.inputs[1]);
  return weights ? convolving(node, graph, channel_parts(graph, node.inputs[0]), *weights, third_input(node))
                 : std::nullopt;
}

std::optional<Patch> narrow_conv(const Node& node, const GraphView& graph) {
  const std::optional<ScaledWeights> weights = scaled_weights(graph, node.inputs[1]);
  const auto found = weights ? integers_for(graph, node.inputs[0], *weights, 0) : std::nullopt;
  if (!weights || !found) return std::nullopt;
  return convolving(node, graph, {found->second, "", ""}, weights->codes, third_input(node), found->first);
}

std::optional<Patch> lower_conv_integer(const Node& node, const GraphView& graph) {
  const std::optional<Integers> integers = integers_of(node, graph, 0);
  if (!integers) return std::nullopt;
  return convolving(node, graph, {node.inputs[0], "", third_input(node)}, *graph.constant_tensor(node.inputs[1]), "",
                    integers);
}

// Kind::kOther for any layer that cannot be in a chain.
Kind kind_in_chain(const Layer& layer) {
  const Conv* conv = layer.as<Conv>();
  if (!conv || layer.integers || layer.weights.dim() != 4 || layer.weights.numel() > kMostChainedWeights)
    return Kind::kOther;
  return kind_of(layer.weights.sizes(), conv->convolution.groups, conv->is_transposed);
}

bool is_pointwise(const Layer& layer) {
  return kind_in_chain(layer) == Kind::kDense && layer.weights.sizes().slice(2) == at::IntArrayRef{1, 1} &&
         layer.as<Conv>()->keeps_pixels;
}

std::optional<Patch> chain_convolutions(const Node& node, const GraphView& graph) {
  const Layer& layer = *details_of<Layer>(&node);
  const Node* producer = graph.uses(node.inputs[0]) == 1 ? graph.producer(node.inputs[0]) : nullptr;
  std::vector<Layer> chain = layers_in(producer);
  const bool has_one_source = node.inputs.size() == (layer.epilogue.has_residual ? 2 : 1);
  if (chain.empty() || chain.back().epilogue.has_residual || !has_one_source) return std::nullopt;
  const bool continues = kind_in_chain(layer) == Kind::kDepthwise
                             ? chain.size() == 1 && kind_in_chain(chain.back()) == Kind::kDense
                             : is_pointwise(layer) && kind_in_chain(chain.back()) == Kind::kDepthwise;
  if (!continues) return std::nullopt;
  chain.push_back(layer);
  Node fused = fused_node("SeparableConv", node, producer->inputs);
  if (layer.epilogue.has_residual) fused.inputs.push_back(node.inputs[1]);
  fused.attributes["weights"] = {
      join(chain, " ", [](const Layer& member) { return describe(member.weights.sizes()); })};
  fused.details = SeparableConv{std::move(chain)};
  return Patch::replace_with(std::move(fused));
}

}  // namespace

void add_conv_rules(Registry& ops) {
  add_cpu_rule(ops, {"narrow_conv", Stage::kNarrow, {"Conv"}, narrow_conv});
  add_cpu_rule(ops, {"lower_conv_integer", Stage::kLower, {"ConvInteger"}, lower_conv_integer});
  add_cpu_rule(ops, {"lower_conv", Stage::kLower, {"Conv", "ConvTranspose"}, lower_conv});
  add_cpu_rule(ops, {"chain_convolutions", Stage::kFuse, {kDomain + ":Conv"}, chain_convolutions});
}

}  // namespace rushlight::fast
