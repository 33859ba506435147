// Convolutions with constant weights become layers, and a depthwise one is chained to its neighbours.
#include <algorithm>

#include "fast/rewrite/rules.h"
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

std::optional<Patch> lower_conv(const Node& node, const GraphView& graph) {
  const Tensor* weights = float_constant(graph, node.inputs[1]);
  const Tensor* bias = node.has_input(2) ? float_constant(graph, node.inputs[2]) : nullptr;
  if (!weights || weights->dim() < 3 || weights->dim() > 5 || weights->numel() == 0 || (node.has_input(2) && !bias))
    return std::nullopt;
  const Conv conv{Convolution(node), node.is("ConvTranspose"), all_are(node, "strides", 1) && all_are(node, "pads", 0)};
  if (bias && bias->numel() != (conv.is_transposed ? weights->size(1) * conv.convolution.groups : weights->size(0)))
    return std::nullopt;
  Node fused = fused_node(node.op_type, node, channel_parts(graph, node.inputs[0]));
  fused.attributes = node.attributes;  // Only to be shown.
  return Patch::replace_with(with_layer(std::move(fused), {conv, *weights, {bias ? bias->flatten() : Tensor{}}}));
}

// Kind::kOther for any layer that cannot be in a chain.
Kind kind_in_chain(const Layer& layer) {
  const Conv* conv = layer.as<Conv>();
  if (!conv || layer.weights.dim() != 4 || layer.weights.numel() > kMostChainedWeights) return Kind::kOther;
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
  add_cpu_rule(ops, {"lower_conv", Stage::kLower, {"Conv", "ConvTranspose"}, lower_conv});
  add_cpu_rule(ops, {"chain_convolutions", Stage::kFuse, {kDomain + ":Conv"}, chain_convolutions});
}

}  // namespace rushlight::fast
