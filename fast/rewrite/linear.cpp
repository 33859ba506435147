// Products with constant weights become layers.
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "fast/rewrite/rules.h"
#include "ops/microsoft/blockwise.h"

namespace rushlight::fast {
namespace {

const Tensor* constant_matrix(const GraphView& graph, const std::string& value) {
  const Tensor* matrix = float_constant(graph, value);
  return matrix && matrix->dim() == 2 && matrix->numel() > 0 ? matrix : nullptr;
}

std::optional<Patch> lower_matmul(const Node& node, const GraphView& graph) {
  const Tensor* weights = constant_matrix(graph, node.inputs[1]);
  if (!weights) return std::nullopt;
  return Patch::replace_with(with_layer(fused_node("Linear", node, {node.inputs[0]}), {Linear{}, *weights}));
}

std::optional<Patch> lower_gemm(const Node& node, const GraphView& graph) {
  const Tensor* given = constant_matrix(graph, node.inputs[1]);
  if (!given || node.flag("transA") || node.attr<float>("alpha") != 1) return std::nullopt;
  const Tensor weights = node.flag("transB") ? given->t() : *given;
  // From opset 29 on, A may have any rank.
  Layer layer{Linear{node.opset < 29 ? std::optional<int64_t>(2) : std::nullopt}, weights};
  if (const auto beta = node.attr<float>("beta"); node.has_input(2) && beta != 0) {
    const Tensor* bias = float_constant(graph, node.inputs[2]);
    const Ints row{1, weights.size(1)};
    if (!bias || !at::is_expandable_to(bias->sizes(), row)) return std::nullopt;
    layer.epilogue.bias = (beta == 1 ? *bias : *bias * beta).expand(row)[0];
  }
  return Patch::replace_with(with_layer(fused_node("Linear", node, {node.inputs[0]}), std::move(layer)));
}

std::optional<Patch> lower_matmul_nbits(const Node& node, const GraphView& graph) {
  const auto optional = [&](size_t index) {
    return node.has_input(index) ? graph.constant_tensor(node.inputs[index]) : nullptr;
  };
  for (size_t i = 1; i < node.inputs.size(); ++i) {
    if (node.has_input(i) && !optional(i)) return std::nullopt;
  }
  if (!optional(1) || !optional(2) || optional(2)->scalar_type() != at::kFloat || optional(4)) return std::nullopt;
  const microsoft::BlockwiseMatrix matrix(node);
  // From this level on, the file allows its activations to be rounded to 8 bits.
  constexpr int64_t kIntegerLevel = 4;
  Codes codes{.depth = matrix.depth,
              .bits = matrix.bits,
              .block_size = matrix.block_size,
              .is_packed = true,
              .codes = matrix.codes(*optional(1)).contiguous().t(),
              .scales = matrix.scales(*optional(2)).t(),
              .allows_rounding = node.attr<int64_t>("accuracy_level", 0) >= kIntegerLevel};
  if (const Tensor* given = optional(3)) {
    const bool are_packed = given->scalar_type() == at::kByte;
    if (are_packed ? given->numel() != matrix.columns * ceil_div(matrix.blocks * matrix.bits, 8)
                   : !is_real(given->scalar_type()))
      return std::nullopt;
    codes.zero_points = (are_packed ? given->reshape({matrix.columns, -1}) : matrix.scales(*given)).t();
  }
  Layer layer{Linear{.codes = codes}, codes.codes};
  if (optional(5)) layer.epilogue.bias = optional(5)->to(at::kFloat).expand({matrix.columns});
  return Patch::replace_with(with_layer(fused_node("Linear", node, {node.inputs[0]}), std::move(layer)));
}

// The constant of the Mul that `scales` is, if its other factor is `input_scale`.
const Tensor* weight_scale(const GraphView& graph, const std::string& scales, const std::string& input_scale) {
  const Node* product = graph.producer(scales);
  if (!product || !product->is("Mul") || std::ranges::count(product->inputs, input_scale) != 1) return nullptr;
  return float_constant(graph, product->inputs[product->inputs[0] == input_scale ? 1 : 0]);
}

// Cast(MatMulInteger(q, weights, zero_point, ...)) * (scale * constant), with q, scale and zero_point from one
// quantizer.
std::optional<Patch> lower_integer_product(const Node& node, const GraphView& graph) {
  for (const size_t side : {0, 1}) {
    const Node* cast = graph.sole_producer(node.inputs[side], "Cast");
    const Node* product = cast ? graph.sole_producer(cast->inputs[0], "MatMulInteger") : nullptr;
    const Node* quantizer = product ? graph.producer(product->inputs[0]) : nullptr;
    if (!quantizer || !quantizer->is("DynamicQuantizeLinear") || quantizer->outputs.size() != 3) continue;
    const Names& parts = quantizer->outputs;
    const Tensor* weights = graph.constant_tensor(product->inputs[1]);
    const Tensor* scale = weight_scale(graph, node.inputs[1 - side], parts[1]);
    const Tensor no_zero_point = at::zeros({}, at::kInt);
    const Tensor* zero_point = product->has_input(3) ? graph.constant_tensor(product->inputs[3]) : &no_zero_point;
    if (!weights || weights->dim() != 2 || weights->numel() == 0 || !is_integer(weights->scalar_type()) ||
        bit_width(weights->scalar_type()) != 8)
      continue;
    const auto is_by_column = [&](const Tensor* x) {
      return x && x->dim() <= 1 && (x->numel() == 1 || x->numel() == weights->size(1));
    };
    if (!is_by_column(scale) || !is_by_column(zero_point) ||
        graph.element_type(cast->outputs[0]) != ElementType::kFloat)
      continue;
    if (product->inputs[0] != parts[0] || !product->has_input(2) || product->inputs[2] != parts[2]) continue;
    return Patch::replace_with(
        with_layer(fused_node("QuantizedLinear", node, parts), {QuantizedLinear{*scale, *zero_point}, *weights}));
  }
  return std::nullopt;
}

}  // namespace

void add_linear_rules(Registry& ops) {
  add_cpu_rule(ops, {"lower_matmul", Stage::kLower, {"MatMul"}, lower_matmul});
  add_cpu_rule(ops, {"lower_gemm", Stage::kLower, {"Gemm"}, lower_gemm});
  add_cpu_rule(ops, {"lower_matmul_nbits", Stage::kLower, {"com.microsoft:MatMulNBits"}, lower_matmul_nbits});
  add_cpu_rule(ops, {"lower_integer_product", Stage::kLower, {"Mul"}, lower_integer_product});
}

}  // namespace rushlight::fast
