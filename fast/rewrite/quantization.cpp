// Brings statically quantized graphs into one form: float operators between Dequantize and Quantize, on uint8 alone.
// Later rules and kernels take the three together, so that the floats never exist.
#include <algorithm>

#include "fast/program/program.h"
#include "fast/rewrite/rules.h"
#include "ops/microsoft/expansion.h"

namespace rushlight::fast {
namespace {

using enum ElementType;
using microsoft::Expansion;

// The quantization that a node's inputs from `first` on state, if they are one constant scale and zero point. That of
// int8 is given as that of uint8.
std::optional<simd::Quantization> quantization_at(const Node& node, size_t first, const GraphView& graph,
                                                  ElementType type) {
  const Tensor* scale = node.has_input(first) ? float_constant(graph, node.inputs[first]) : nullptr;
  if (!scale || scale->numel() != 1 || (type != kUInt8 && type != kInt8)) return std::nullopt;
  simd::Quantization result{*floats(*scale), type == kInt8 ? kHalfOfAByte : 0};
  if (node.has_input(first + 1)) {
    const Tensor* zero_point = graph.constant_tensor(node.inputs[first + 1]);
    if (!zero_point || zero_point->numel() != 1 || zero_point->scalar_type() != dtype_of(type)) return std::nullopt;
    result.zero_point += zero_point->item<int32_t>();
  }
  return result.scale >= 1 / kLargestScale && result.scale <= kLargestScale ? std::optional(result) : std::nullopt;
}

// QLinearConv, QLinearMatMul and QGemm start with the same six inputs.
std::optional<Patch> spell_out(const Node& node, const GraphView& graph) {
  const bool is_gemm = node.op_type == "QGemm";
  const size_t bias = is_gemm ? 6 : 8;
  const size_t output = is_gemm ? 7 : 6;
  Expansion x(node, [&] { return graph.fresh_name(node.outputs[0]); });
  const auto is_static = [&](size_t scale) {
    return quantization_at(node, scale, graph, graph.element_type(x.input(scale + 1))).has_value();
  };
  const Tensor* weights = graph.constant_tensor(x.input(3));
  const Tensor* scales = float_constant(graph, x.input(4));
  const Tensor* sums = graph.constant_tensor(x.input(bias));
  const bool has_columns = weights && (node.is("QLinearConv") || weights->dim() == 2) && scales && scales->dim() <= 1;
  if (!is_static(1) || (node.has_input(output) && !is_static(output)) || (node.has_input(bias) && !sums) ||
      !(has_columns || (node.is("QLinearMatMul") && is_static(4))))
    return std::nullopt;

  const int64_t channel_axis = node.is("QLinearConv") || node.flag("transB") ? 0 : 1;
  Names operands{x("DequantizeLinear", {x.input(0), x.input(1), x.input(2)}),
                 x("DequantizeLinear", {x.input(3), x.input(4), x.input(5)}, {{"axis", {channel_axis}}})};
  if (sums) {
    if (sums->dim() != 1 || (scales->numel() != 1 && scales->numel() != sums->numel())) return std::nullopt;
    const double factor = double{*floats(*float_constant(graph, x.input(1)))} * node.attr("alpha", 1.0F);
    operands.push_back(x.constant((sums->to(at::kDouble) * scales->to(at::kDouble) * factor).to(at::kFloat)));
  }
  const std::string y =
      x(is_gemm ? "Gemm" : node.op_type.substr(std::string_view("QLinear").size()), operands, node.attributes);
  x.output(0, node.has_input(output) ? x("QuantizeLinear", {y, x.input(output), x.input(output + 1)}) : y);
  return std::move(x.patch);
}

template <class Details>
Node quantizing(const std::string& op_type, const Node& beside, const std::string& input, const std::string& output,
                simd::Quantization by) {
  Node node = fused_node(op_type, beside, {input}, Details{by});
  node.outputs = {output};
  node.attributes = {{"scale", {by.scale}}, {"zero_point", {int64_t{by.zero_point}}}};  // Only to be shown.
  return node;
}

// Flip turns int8 into the uint8 that is larger by 128, or back. Between two layers, the two cancel.
Node flip(const Node& beside, const std::string& input, const std::string& output, ElementType to) {
  Node node = fused_node("Flip", beside, {input});
  node.outputs = {output};
  node.attributes["to"] = {static_cast<int64_t>(to)};
  return node;
}

// The uint8 of which an int8 value is the Flip; empty if there is none.
std::string unflipped(const GraphView& graph, const std::string& value) {
  const Node* node = graph.producer(value);
  return node && node->qualified_op() == kDomain + ":Flip" && graph.element_type(value) == kInt8 ? node->inputs[0] : "";
}

std::optional<Patch> lower_quantize(const Node& node, const GraphView& graph) {
  const auto declared = node.attr<int64_t>("output_dtype", 0);
  const ElementType type = node.has_input(2)                         ? graph.element_type(node.inputs[2])
                           : declared == static_cast<int64_t>(kInt8) ? kInt8
                                                                     : kUInt8;
  const auto by = quantization_at(node, 1, graph, type);
  if (!by || graph.element_type(node.inputs[0]) != kFloat ||
      (declared != 0 && declared != static_cast<int64_t>(type)) ||
      node.attr<int64_t>("precision", 0) > static_cast<int64_t>(kFloat))
    return std::nullopt;
  const std::string bytes = type == kUInt8 ? node.outputs[0] : graph.fresh_name(node.outputs[0]);
  Patch patch = Patch::replace_with(quantizing<Quantize>("Quantize", node, node.inputs[0], bytes, *by));
  if (type == kInt8) patch.nodes.push_back(flip(node, bytes, node.outputs[0], kInt8));
  return patch;
}

std::optional<Patch> lower_dequantize(const Node& node, const GraphView& graph) {
  std::string bytes = node.inputs[0];
  const auto by = quantization_at(node, 1, graph, graph.element_type(bytes));
  if (!by || graph.constant(bytes) || node.attr<int64_t>("output_dtype", 0) > static_cast<int64_t>(kFloat))
    return std::nullopt;
  Patch patch;
  if (graph.element_type(bytes) == kInt8) {
    bytes = unflipped(graph, node.inputs[0]);
    if (bytes.empty())
      patch.nodes.push_back(flip(node, node.inputs[0], bytes = graph.fresh_name(node.inputs[0]), kUInt8));
  }
  patch.nodes.push_back(quantizing<Dequantize>("Dequantize", node, bytes, node.outputs[0], *by));
  return patch;
}

// How many of a node's first inputs it only selects elements from, by their place or their order. 0 if it does more.
size_t selected_inputs(const Node& node) {
  if (node.is("Concat")) return node.inputs.size();
  return is_movement(node) || (node.is("MaxPool") && node.outputs.size() == 1) ? 1 : 0;
}

std::optional<Patch> select_before_flipping(const Node& node, const GraphView& graph) {
  const size_t count = selected_inputs(node);
  if (count == 0 || graph.element_type(node.inputs[0]) != kInt8) return std::nullopt;
  Patch patch = Patch::replace_with(node);
  for (size_t i = 0; i < count; ++i) {
    patch.nodes[0].inputs[i] = unflipped(graph, node.inputs[i]);
    if (patch.nodes[0].inputs[i].empty()) return std::nullopt;
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (!node.has_output(i)) continue;
    const std::string bytes = patch.nodes[0].outputs[i] = graph.fresh_name(node.outputs[i]);
    patch.nodes.push_back(flip(node, bytes, node.outputs[i], kInt8));
  }
  return patch;
}

// Whether a value is dequantized, or selected in a few steps from values that are.
bool comes_from_bytes(const GraphView& graph, const std::string& value, int steps = 4) {
  const Node* node = graph.producer(value);
  if (details_of<Dequantize>(node)) return true;
  const size_t count =
      node && steps > 0 && graph.uses(value) == 1 && node->outputs.size() == 1 ? selected_inputs(*node) : 0;
  return count > 0 && std::ranges::all_of(node->inputs | std::views::take(count), [&](const std::string& input) {
           return comes_from_bytes(graph, input, steps - 1);
         });
}

// A Quantize moves up to the Dequantize before it. If the two agree, both go.
std::optional<Patch> quantize_before_selecting(const Node& node, const GraphView& graph) {
  const simd::Quantization by = *details_of<Quantize>(&node);
  if (!comes_from_bytes(graph, node.inputs[0])) return std::nullopt;
  Node source = *graph.producer(node.inputs[0]);
  if (const auto* from = details_of<Dequantize>(&source)) {
    const bool agree = from->scale == by.scale && from->zero_point == by.zero_point;
    return agree ? std::optional(Patch::alias(node.outputs[0], source.inputs[0])) : std::nullopt;
  }
  Patch patch;
  for (std::string& input : source.inputs | std::views::take(selected_inputs(source)))
    input =
        patch.nodes.emplace_back(quantizing<Quantize>("Quantize", node, input, graph.fresh_name(input), by)).outputs[0];
  source.outputs = node.outputs;
  patch.nodes.push_back(std::move(source));
  return patch;
}

}  // namespace

void add_quantization_rules(Registry& ops) {
  add_cpu_rule(ops,
               {"spell_out", Stage::kSimplify, {"QLinearConv", "QLinearMatMul", "com.microsoft:QGemm"}, spell_out});
  add_cpu_rule(ops, {"lower_quantize", Stage::kNarrow, {"QuantizeLinear"}, lower_quantize});
  add_cpu_rule(ops, {"lower_dequantize", Stage::kNarrow, {"DequantizeLinear"}, lower_dequantize});
  add_cpu_rule(ops, {"select_before_flipping", Stage::kNarrow, {}, select_before_flipping});
  add_cpu_rule(ops, {"quantize_before_selecting", Stage::kNarrow, {kDomain + ":Quantize"}, quantize_before_selecting});
}

}  // namespace rushlight::fast
