// Functions of one tensor, element by element.
#include "ops/common.h"
#include "ops/families.h"

namespace rushlight::ops {
namespace {

Kernel unary(Tensor (*function)(const Tensor&)) {
  return [function](const Tensor& x) { return function(x); };
}

Tensor absolute(const Tensor& x) { return is_unsigned(x.scalar_type()) ? x : at::abs(x); }

Tensor sign(const Tensor& x) {
  if (is_unsigned(x.scalar_type())) return x.to(at::kBool).to(x.scalar_type());
  return x.is_floating_point() ? at::where(x.isnan(), x, at::sign(x)) : at::sign(x);
}

// ATen cannot classify float8.
Tensor classifiable(const Tensor& x) { return is_real(x.scalar_type()) ? x : convert(x, at::kFloat); }

Kernel is_inf(const Node& node) {
  return [negative = node.flag("detect_negative"), positive = node.flag("detect_positive")](const Tensor& x) {
    const Tensor value = classifiable(x);
    if (negative == positive) return negative ? value.isinf() : at::zeros_like(value, at::kBool);
    return negative ? value.isneginf() : value.isposinf();
  };
}

// Where the bounds cross, the upper one wins.
Tensor clip_11(const Tensor& x, const OptionalTensor& low, const OptionalTensor& high) {
  const auto scalar = [](const Tensor& bound) { return bound.numel() == 1 ? bound.reshape({}) : bound; };
  const Tensor raised = low ? at::maximum(x, scalar(*low)) : x;
  return high ? at::minimum(raised, scalar(*high)) : raised;
}

Kernel clip_1(const Node& node) {
  const double low = node.attr<float>("min", -HUGE_VALF);
  const double high = node.attr<float>("max", HUGE_VALF);
  return [=](const Tensor& x) { return at::clamp(x, low, high); };
}

}  // namespace

void add_math_ops(Registry& ops) {
  ops.add("Abs", 1, absolute);
  ops.add("Acos", 7, unary(at::acos));
  ops.add("Acosh", 9, unary(at::acosh));
  ops.add("Asin", 7, unary(at::asin));
  ops.add("Asinh", 9, unary(at::asinh));
  ops.add("Atan", 7, unary(at::atan));
  ops.add("Atanh", 9, unary(at::atanh));
  ops.add("BitwiseNot", 18, unary(at::bitwise_not)).carry(Carry::kBits);
  ops.add("Ceil", 1, unary(at::ceil));
  ops.add("Clip", 1, clip_1).carry(Carry::kHalfAsFloat);
  ops.add("Clip", 11, clip_11).carry(Carry::kOrder);
  ops.add("Cos", 7, unary(at::cos));
  ops.add("Cosh", 9, unary(at::cosh));
  ops.add("Erf", 9, unary(at::erf)).carry(Carry::kIntegerAsDouble);
  ops.add("Exp", 1, unary(at::exp));
  ops.add("Expm1", 29, unary(at::expm1));
  ops.add("Floor", 1, unary(at::floor));
  ops.add("IsInf", 10, is_inf);
  ops.add("IsNaN", 9, [](const Tensor& x) { return classifiable(x).isnan(); });
  ops.add("Log", 1, unary(at::log));
  ops.add("Log1p", 29, unary(at::log1p));
  ops.add("Neg", 1, unary(at::neg));
  ops.add("Not", 1, unary(at::logical_not));
  ops.add("Reciprocal", 1, unary(at::reciprocal));
  ops.add("Round", 11, unary(at::round));
  ops.add("Sign", 9, sign);
  ops.add("Sin", 7, unary(at::sin));
  ops.add("Sinh", 9, unary(at::sinh));
  ops.add("Sqrt", 1, unary(at::sqrt));
  ops.add("Tan", 7, unary(at::tan));
  ops.add("Tanh", 1, unary(at::tanh));
}

}  // namespace rushlight::ops
