#include "ops/linear_algebra.h"

#include <cmath>

#include "ops/families.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

// An integer tensor stays exact under a whole factor. Under any other it becomes double.
Tensor scaled(const Tensor& x, float factor) {
  if (factor == 1) return x;
  if (!is_integer(x.scalar_type())) return x * factor;
  const bool is_whole = std::trunc(factor) == factor && std::abs(factor) < 0x1p31F;
  return is_whole ? carried(Carry::kBits, x, [&](const Tensor& bits) { return bits * static_cast<int64_t>(factor); })
                        .tensor()
                  : x.to(at::kDouble) * factor;
}

Kernel einsum(const Node& node) {
  return [equation = node.attr<std::string>("equation")](const Tensors& operands) {
    const at::ScalarType dtype = operands[0].scalar_type();
    if (!is_integer(dtype))
      return at_full_precision(operands, [&](const Tensors& all) { return at::einsum(equation, all); });
    Tensors wide;  // ATen widens some intermediate sums and not others.
    for (const Tensor& operand : operands) wide.push_back(operand.to(at::kLong));
    return at::einsum(equation, wide).to(dtype);
  };
}

// Each group multiplies all the rows that chose it at once. The weights of the others are never read.
Kernel grouped_matmul(const Node& node) {
  const auto kernel = [transposed = node.flag("transB")](const Tensor& x, const Tensor& given_weights,
                                                         const Tensor& groups, const OptionalTensor& bias) {
    require(x.dim() == 2 && given_weights.dim() == 3, "the input must have rank 2, and the weights rank 3");
    require(groups.dim() == 2 && groups.size(0) == x.size(0), "group_indices needs a row for each row of the input");
    const Tensor weights = transposed ? given_weights.mT() : given_weights;
    const int64_t columns = weights.size(2);
    require(weights.size(1) == x.size(1), "the input has {} columns, but the weights have {} rows", x.size(1),
            weights.size(1));
    require(!bias || bias->sizes() == Ints{weights.size(0), columns}, "the bias must have the shape [{},{}]",
            weights.size(0), columns);

    std::map<int64_t, Ints> places_by_group;  // In the flattened indices.
    for (int64_t place = 0; const int64_t group : to_ints(groups)) places_by_group[group].push_back(place++);
    const at::ScalarType working = at::promote_types(x.scalar_type(), at::kFloat);
    Tensor y = at::empty({groups.numel(), columns}, x.options());
    for (const auto& [group, list] : places_by_group) {
      require(group >= 0 && group < weights.size(0), "there is no group {} among {}", group, weights.size(0));
      const Tensor places = upload(int_tensor(list), x.device());
      const Tensor rows = x.index_select(0, places.floor_divide(groups.size(1)));
      const Tensor product = ops::matmul(rows.to(working), weights[group].to(working));
      y.index_copy_(0, places, (bias ? product + (*bias)[group] : product).to(x.scalar_type()));
    }
    return y.view({groups.size(0), groups.size(1), columns});
  };
  return Kernel(kernel).reading_on_host({2});
}

}  // namespace

Tensor at_full_precision(Tensors operands, c10::function_ref<Tensor(const Tensors&)> product) {
  const auto is_lowered = [](at::Float32Op op) {
    const at::Float32Precision chosen = at::globalContext().float32Precision(at::Float32Backend::MKLDNN, op);
    return chosen == at::Float32Precision::BF16 || chosen == at::Float32Precision::TF32;
  };
  const bool is_at_risk = operands[0].is_cpu() && operands[0].scalar_type() == at::kFloat &&
                          (is_lowered(at::Float32Op::MATMUL) || is_lowered(at::Float32Op::CONV));
  if (!is_at_risk) return product(operands);
  for (Tensor& operand : operands) {
    if (operand.defined()) operand = operand.to(at::kDouble);
  }
  return product(operands).to(at::kFloat);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  require(a.dim() > 0 && b.dim() > 0, "the inputs must have rank 1 or more");
  const int64_t rows = b.size(b.dim() == 1 ? 0 : -2);
  require(a.size(-1) == rows, "A has {} columns, but B has {} rows", a.size(-1), rows);
  return at_full_precision({a, b}, [](const Tensors& both) { return at::matmul(both[0], both[1]); });
}

Tensor affine_map(const Tensor& x, const Tensor& weights, const Tensor& bias) {
  if (!x.is_cpu()) return at::matmul(x, weights).add_(bias);
  return at_full_precision({x, weights, bias},
                           [](const Tensors& all) { return at::linear(all[0], all[1].t(), all[2]); });
}

Kernel gemm(const Node& node) {
  return [alpha = node.attr("alpha", 1.0F), beta = node.attr("beta", 1.0F), transpose_a = node.flag("transA"),
          transpose_b = node.flag("transB"),
          takes_any_rank = node.opset >= 29](const Tensor& a, const Tensor& b, const OptionalTensor& c) {
    require(b.dim() == 2 && (takes_any_rank || a.dim() == 2), "B must have rank 2, and so must A before opset 29");
    const at::ScalarType dtype = a.scalar_type();
    const Value type_sample = a;
    const Carrier bits(Carry::kBits, {&type_sample, 1});
    const Tensor left = bits.encode(transpose_a && a.dim() > 1 ? a.mT() : a);
    const Tensor product = scaled(bits.decode(ops::matmul(left, bits.encode(transpose_b ? b.t() : b))).tensor(), alpha);
    if (!c || beta == 0) return convert(product, dtype);
    const Tensor bias = scaled(*c, beta).expand_as(product);
    if (product.scalar_type() == dtype && bias.scalar_type() == dtype)
      return bits.decode(bits.encode(product) + bits.encode(bias)).tensor();
    return convert(product.to(at::kDouble) + bias.to(at::kDouble), dtype);
  };
}

void add_linear_algebra_ops(Registry& ops) {
  ops.add("Det", 11, [](const Tensor& x) { return at::linalg_det(x); }).carry(Carry::kHalfAsFloat);
  ops.add("Einsum", 12, einsum).carry(Carry::kBits | Carry::kHalfAsFloat).runs_on(Placement::kDeviceIfReal);
  ops.add("Gemm", 1, gemm).carry(Carry::kHalfAsFloat).runs_on(Placement::kDeviceIfReal);
  ops.add("GroupedMatMul", 29, grouped_matmul);
  ops.add("MatMul", 1, ops::matmul).carry(Carry::kBits | Carry::kHalfAsFloat).runs_on(Placement::kDeviceIfReal);
}

}  // namespace rushlight::ops
