// rushlight:Linear, a product with constant weights.
#include <ATen/ExpandUtils.h>

#include "ops/fast/epilogue.h"
#include "ops/fast/onednn/onednn.h"
#include "ops/fast/product.h"

namespace rushlight::ops::fast {
namespace {

const Tensor* constant_matrix(const GraphView& graph, const std::string& value) {
  const Tensor* matrix = float_constant(graph, value);
  return matrix && matrix->dim() == 2 && matrix->numel() > 0 ? matrix : nullptr;
}

std::optional<Patch> lower_matmul(const Node& node, const GraphView& graph) {
  const Tensor* weights = constant_matrix(graph, node.inputs[1]);
  if (!weights) return std::nullopt;
  return Patch::replace_with(fused_node("Linear", node, {node.inputs[0]}, {{"weights", tensor_attribute(*weights)}}));
}

std::optional<Patch> lower_gemm(const Node& node, const GraphView& graph) {
  const Tensor* given = constant_matrix(graph, node.inputs[1]);
  if (!given || node.flag("transA") || node.attr<float>("alpha") != 1) return std::nullopt;
  const Tensor weights = node.flag("transB") ? given->t() : *given;
  Node linear = fused_node("Linear", node, {node.inputs[0]}, {{"weights", tensor_attribute(weights)}});
  if (node.opset < 29) linear.attributes["rank"] = {int64_t{2}};  // From then on, A may have any rank.
  if (const auto beta = node.attr<float>("beta"); node.has_input(2) && beta != 0) {
    const Tensor* bias = float_constant(graph, node.inputs[2]);
    const Ints row{1, weights.size(1)};
    if (!bias || !at::is_expandable_to(bias->sizes(), row)) return std::nullopt;
    linear.attributes["bias"] = tensor_attribute((beta == 1 ? *bias : *bias * beta).expand(row)[0]);
  }
  return Patch::replace_with(std::move(linear));
}

using Multiply = std::function<void(const Tensor& x, const Tensor& y, const simd::Epilogue&)>;

Multiply packed_product(const Tensor& matrix, [[maybe_unused]] const Target& target) {
#if RUSHLIGHT_WITH_ONEDNN
  if (target.precision == Precision::kBFloat16 && onednn::has_bfloat16()) return onednn::BFloat16Product(matrix);
#endif
  return [weights = Weights(matrix)](const Tensor& x, const Tensor& y, const simd::Epilogue& epilogue) {
    multiply(Rows::of(floats(x), x.numel() / weights.depth(), weights.depth()), weights.panels(),
             {y.data_ptr<float>(), weights.columns(), epilogue});
  };
}

Kernel linear(const Node& node, const Target& target) {
  const Tensor matrix = tensor_attr(node, "weights");
  return [product = packed_product(matrix, target), depth = matrix.size(0), columns = matrix.size(1),
          epilogue = Epilogue(node), rank = node.optional_attr<int64_t>("rank")](Call& call) {
    const Tensor& x = call.input(0).tensor();
    require(x.scalar_type() == at::kFloat, "the weights are float, so A must be too");
    require(x.dim() == rank.value_or(std::max<int64_t>(x.dim(), 1)), "A cannot have rank {}", x.dim());
    require(x.size(-1) == depth, "A has {} columns, but B has {} rows", x.size(-1), depth);
    at::DimVector shape(x.sizes());
    shape.back() = columns;
    const Tensor y = allocate(shape);
    call.set(0, epilogue.apply(call, y, [&](const simd::Epilogue& steps) { product(dense(x), y, steps); }));
  };
}

}  // namespace

void add_linear(Registry& ops) {
  add_fused(ops, "Linear", linear);
  add_cpu_rule(ops, {"lower_matmul", Stage::kLower, {"MatMul"}, lower_matmul});
  add_cpu_rule(ops, {"lower_gemm", Stage::kLower, {"Gemm"}, lower_gemm});
}

}  // namespace rushlight::ops::fast
