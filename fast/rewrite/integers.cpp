// A layer that multiplies bytes takes in what scales its sums, and what quantizes them again.
#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

using simd::Output;

// A copy of the layer that makes `value` for one reader, if it multiplies bytes and gives this.
std::optional<Layer> integer_layer(const GraphView& graph, const std::string& value, Output gives) {
  const Layer* layer = graph.uses(value) == 1 ? details_of<Layer>(graph.producer(value)) : nullptr;
  return layer && layer->integers && layer->integers->gives == gives ? std::optional(*layer) : std::nullopt;
}

std::optional<Patch> absorb_cast(const Node& node, const GraphView& graph) {
  std::optional<Layer> layer = integer_layer(graph, node.inputs[0], Output::kIntegers);
  if (!layer || node.opset < 6 || node.attr<int64_t>("to") != static_cast<int64_t>(ElementType::kFloat))
    return std::nullopt;
  layer->integers->gives = Output::kFloats;
  return continued(graph, node.inputs[0], node, std::move(*layer));
}

// A Mul by a constant, by one number that the run computes, or by the product of the two.
std::optional<Patch> absorb_scales(const Node& node, const GraphView& graph) {
  for (const size_t side : {0, 1}) {
    const std::string& sums = node.inputs[side];
    std::optional<Layer> layer = integer_layer(graph, sums, Output::kFloats);
    if (!layer || layer->integers->scale.defined() || node.opset < 7) continue;
    if (const Epilogue& steps = layer->epilogue; steps.bias.defined() || steps.has_residual || steps.activation)
      continue;
    const Node* product = graph.producer(node.inputs[1 - side]);
    Names computed = product && product->is("Mul") ? product->inputs : Names{node.inputs[1 - side]};
    Tensor scale;
    std::erase_if(computed, [&](const std::string& factor) {
      return !scale.defined() && (scale = per_channel(float_constant(graph, factor), *layer, graph, sums)).defined();
    });
    const auto is_one_float = [&](const std::string& factor) {
      return graph.element_type(factor) == ElementType::kFloat && graph.shape(factor).rank() == 0;
    };
    if (computed.size() > 1 || !std::ranges::all_of(computed, is_one_float)) continue;
    layer->integers->scale = scale.defined() ? scale : at::ones({}, at::kFloat);
    Patch patch = continued(graph, sums, node, std::move(*layer));
    if (!computed.empty()) patch.nodes[0].inputs[Integers::kScale] = computed[0];
    return patch;
  }
  return std::nullopt;
}

// Only a clamp can be applied to numbers that count steps.
std::optional<Patch> absorb_quantizer(const Node& node, const GraphView& graph) {
  std::optional<Layer> layer = integer_layer(graph, node.inputs[0], Output::kFloats);
  if (!layer || graph.producer(node.inputs[0])->has_input(Integers::kScale)) return std::nullopt;
  const Epilogue& steps = layer->epilogue;
  if (steps.has_residual || (steps.activation && !steps.activation->clamps())) return std::nullopt;
  const auto is_moderate = [](const Tensor& x) { return !x.defined() || x.abs().max().item<float>() <= kLargestScale; };
  if (!is_moderate(steps.bias) || !is_moderate(layer->integers->scale)) return std::nullopt;
  layer->integers->gives = Output::kBytes;
  layer->integers->output = *details_of<Quantize>(&node);
  return continued(graph, node.inputs[0], node, std::move(*layer));
}

}  // namespace

void add_integer_rules(Registry& ops) {
  add_cpu_rule(ops, {"absorb_cast", Stage::kLower, {"Cast"}, absorb_cast});
  add_cpu_rule(ops, {"absorb_scales", Stage::kLower, {"Mul"}, absorb_scales});
  add_cpu_rule(ops, {"absorb_quantizer", Stage::kLower, {kDomain + ":Quantize"}, absorb_quantizer});
}

}  // namespace rushlight::fast
