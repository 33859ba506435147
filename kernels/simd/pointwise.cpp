// The table of pointwise functions. Epilogues, streams and compiled programs all take theirs from it.
#include <cmath>
#include <unordered_map>
#include <vector>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/pointwise.cpp"
#include <hwy/foreach_target.h>
// After it, like all that is compiled for each instruction set.
#include <hwy/contrib/math/math-inl.h>

#include "kernels/simd/vector-inl.h"
// After the vectors that it uses.
#include "kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

using V = Vector;
using Role = PointwiseFunction::Role;

template <class Function>
HWY_FLATTEN void apply(float* out, const float* a, const float* b, const float* c, int64_t count) {
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    if constexpr (std::is_invocable_v<Function, V>) {
      at.store(Function{}(at.load(a + i)), out + i);
    } else if constexpr (std::is_invocable_v<Function, V, V>) {
      at.store(Function{}(at.load(a + i), at.load(b + i)), out + i);
    } else {
      at.store(Function{}(at.load(a + i), at.load(b + i), at.load(c + i)), out + i);
    }
  });
}

template <class Function>
PointwiseFunction row(std::string_view name, Role role, Function /*function*/,
                      std::vector<std::string_view> attributes = {}) {
  const size_t operands = std::is_invocable_v<Function, V> ? 1 : std::is_invocable_v<Function, V, V> ? 2 : 3;
  return {name, role, apply<Function>, operands - attributes.size(), std::move(attributes)};
}

HWY_INLINE V hard_sigmoid(V x, V alpha, V beta) { return clamp(hn::MulAdd(x, alpha, beta), splat(0), splat(1)); }

}  // namespace

std::vector<PointwiseFunction> pointwise_table() {
  using enum Role;
  return {
      row("Abs", kArithmetic, [](V x) HWY_ATTR { return hn::Abs(x); }),
      row("Add", kArithmetic, [](V a, V b) HWY_ATTR { return hn::Add(a, b); }),
      row("And", kLogic, [](V a, V b) HWY_ATTR { return hn::And(a, b); }),
      row("CastToBool", kTest, [](V x) HWY_ATTR { return truth(hn::Not(hn::Eq(x, splat(0)))); }),
      row("Ceil", kArithmetic, [](V x) HWY_ATTR { return hn::Ceil(x); }),
      row("Clip", kActivation, [](V x, V low, V high) HWY_ATTR { return minimum(maximum(x, low), high); }),
      row("Copy", kChoice, [](V x) HWY_ATTR { return x; }),
      row("Cos", kArithmetic, [](V x) HWY_ATTR { return circular<true>(x); }),
      row("Dequantize", kQuantizing, [](V x, V scale, V zero) HWY_ATTR { return hn::Mul(hn::Sub(x, zero), scale); }),
      row("Div", kArithmetic, [](V a, V b) HWY_ATTR { return hn::Div(a, b); }),
      row("Elu", kActivation,
          [](V x, V alpha)
              HWY_ATTR { return hn::IfThenElse(hn::Lt(x, splat(0)), hn::Mul(alpha, exp_minus_one(x)), x); },
          {"alpha"}),
      row("Equal", kTest, [](V a, V b) HWY_ATTR { return truth(hn::Eq(a, b)); }),
      row("Erf", kArithmetic, [](V x) HWY_ATTR { return erf(x); }),
      row("Exp", kArithmetic, [](V x) HWY_ATTR { return exp(x); }),
      row("Floor", kArithmetic, [](V x) HWY_ATTR { return hn::Floor(x); }),
      row("Gelu", kActivation, [](V x) HWY_ATTR { return gelu(x); }),
      row("GeluByTanh", kActivation, [](V x) HWY_ATTR { return gelu_by_tanh(x); }),
      row("Greater", kTest, [](V a, V b) HWY_ATTR { return truth(hn::Gt(a, b)); }),
      row("GreaterOrEqual", kTest, [](V a, V b) HWY_ATTR { return truth(hn::Ge(a, b)); }),
      row("HardSigmoid", kActivation, [](V x, V alpha, V beta) HWY_ATTR { return hard_sigmoid(x, alpha, beta); },
          {"alpha", "beta"}),
      row("HardSwish", kActivation,
          [](V x) HWY_ATTR { return hn::Mul(x, hard_sigmoid(x, splat(1.0F / 6), splat(0.5F))); }),
      row("IsNaN", kTest, [](V x) HWY_ATTR { return truth(hn::IsNaN(x)); }),
      row("LeakyRelu", kActivation, [](V x, V alpha) HWY_ATTR { return leak(x, alpha); }, {"alpha"}),
      row("Less", kTest, [](V a, V b) HWY_ATTR { return truth(hn::Lt(a, b)); }),
      row("LessOrEqual", kTest, [](V a, V b) HWY_ATTR { return truth(hn::Le(a, b)); }),
      row("Max", kArithmetic, [](V a, V b) HWY_ATTR { return maximum(a, b); }),
      row("Min", kArithmetic, [](V a, V b) HWY_ATTR { return minimum(a, b); }),
      row("Mul", kArithmetic, [](V a, V b) HWY_ATTR { return hn::Mul(a, b); }),
      row("Neg", kArithmetic, [](V x) HWY_ATTR { return hn::Neg(x); }),
      row("Not", kLogic, [](V x) HWY_ATTR { return truth(hn::Eq(x, splat(0))); }),
      row("Or", kLogic, [](V a, V b) HWY_ATTR { return hn::Or(a, b); }),
      row("PRelu", kActivation, [](V x, V slope) HWY_ATTR { return leak(x, slope); }),
      row("Quantize", kQuantizing, [](V x, V scale, V zero) HWY_ATTR { return quantized(x, scale, zero); }),
      row("Reciprocal", kArithmetic, [](V x) HWY_ATTR { return hn::Div(splat(1), x); }),
      row("Relu", kActivation, [](V x) HWY_ATTR { return hn::IfThenZeroElse(hn::Lt(x, splat(0)), x); }),
      row("Round", kArithmetic, [](V x) HWY_ATTR { return hn::Round(x); }),
      row("RoundToHalf", kArithmetic, [](V x) HWY_ATTR { return widened(hn::DemoteTo(kHalves, x)); }),
      row("Sigmoid", kActivation, [](V x) HWY_ATTR { return sigmoid(x); }),
      row("Sin", kArithmetic, [](V x) HWY_ATTR { return circular<false>(x); }),
      row("Softsign", kActivation, [](V x) HWY_ATTR { return hn::Div(x, hn::Add(hn::Abs(x), splat(1))); }),
      row("Sqrt", kArithmetic, [](V x) HWY_ATTR { return hn::Sqrt(x); }),
      row("Sub", kArithmetic, [](V a, V b) HWY_ATTR { return hn::Sub(a, b); }),
      row("Sum", kArithmetic, [](V a, V b) HWY_ATTR { return hn::Add(a, b); }),
      row("Swish", kActivation, [](V x) HWY_ATTR { return hn::Div(x, hn::Add(splat(1), exp(hn::Neg(x)))); }),
      row("Tanh", kActivation, [](V x) HWY_ATTR { return tanh(x); }),
      row("ThresholdedRelu", kActivation, [](V x, V alpha) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(x, alpha), x); },
          {"alpha"}),
      row("Where", kChoice, [](V test, V a, V b) HWY_ATTR { return hn::IfThenElse(hn::Eq(test, splat(0)), b, a); }),
      row("Xor", kLogic, [](V a, V b) HWY_ATTR { return hn::Xor(a, b); }),
  };
}

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rushlight::simd {

HWY_EXPORT(pointwise_table);

const std::vector<PointwiseFunction>& pointwise_functions() {
  static const std::vector<PointwiseFunction> kTable = HWY_DYNAMIC_DISPATCH(pointwise_table)();
  return kTable;
}

const PointwiseFunction* find_pointwise(std::string_view name) {
  static const auto kByName = [] {
    std::unordered_map<std::string_view, const PointwiseFunction*> by_name;
    for (const PointwiseFunction& function : pointwise_functions()) by_name[function.name] = &function;
    return by_name;
  }();
  const auto found = kByName.find(name);
  return found == kByName.end() ? nullptr : found->second;
}

}  // namespace rushlight::simd
#endif
