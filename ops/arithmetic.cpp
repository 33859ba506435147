// Functions of several broadcast tensors, element by element.
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"
#include "rushlight/memory.h"

namespace rushlight::ops {
namespace {

using Binary = Tensor (*)(const Tensor&, const Tensor&);

// Before opset 7, `axis` says where B's axes line up with A's.
auto binary(Binary function) {
  return [function](const Node& node) -> Kernel {
    const auto axis = node.opset < 7 && node.flag("broadcast") ? node.optional_attr<int64_t>("axis") : std::nullopt;
    if (!axis) return [function](const Tensor& a, const Tensor& b) { return function(a, b); };
    return [function, axis = *axis](const Tensor& a, const Tensor& b) {
      Ints shape = b.sizes().vec();
      shape.resize(static_cast<size_t>(std::max(a.dim() - normalize_axis(axis, a.dim()), b.dim())), 1);
      return function(a, b.reshape(shape));
    };
  };
}

Kernel variadic(Binary function) {
  return [function](const Tensors& inputs) {
    return std::accumulate(inputs.begin() + 1, inputs.end(), inputs[0], function);
  };
}

// Integer arithmetic on the host that ATen lacks for unsigned types, or traps on. The result has A's type, and wraps.
template <class Function>
Tensor on_integers(const Tensor& a, const Tensor& b, const Function& function) {
  const auto shape = at::infer_size_dimvector(a.sizes(), b.sizes());
  const auto widen = [&](const Tensor& x) {
    const Tensor wide = convert(x, at::kLong);
    return (wide.sizes() == shape ? wide : wide.expand(shape)).contiguous();
  };
  const Tensor left = widen(a);
  const Tensor right = widen(b);
  const Tensor result = allocate(shape, at::kLong);
  const auto apply = [&]<class T>(T) {
    const auto* first = static_cast<const T*>(left.const_data_ptr());
    std::transform(first, first + left.numel(), static_cast<const T*>(right.const_data_ptr()),
                   static_cast<T*>(result.data_ptr()), function);
  };
  is_unsigned(a.scalar_type()) ? apply(uint64_t{}) : apply(int64_t{});
  return convert(result, a.scalar_type());
}

template <class T>
bool is_minus_one(T value) {
  return std::cmp_equal(value, -1);
}

// What a device can divide by without a fault: 1 stands in for 0, which fails the run, and for -1, which may overflow.
Tensor safe_divisor(const Tensor& a, const Tensor& b) {
  if (a.numel() > 0) fail_later_if(b == 0, "integer division by zero");
  return b.masked_fill(b.is_signed() ? (b == 0) | (b == -1) : b == 0, 1);
}

Tensor divide(const Tensor& a, const Tensor& b) {
  if (!is_integer(a.scalar_type())) return a / b;
  if (!a.is_cpu()) {
    const Tensor quotient = at::div(a, safe_divisor(a, b), "trunc");
    return b.is_signed() ? at::where(b == -1, -quotient, quotient) : quotient;
  }
  return on_integers(a, b, []<class T>(T x, T y) {
    require(y != 0, "integer division by zero");
    return is_minus_one(y) ? static_cast<T>(0 - static_cast<uint64_t>(x)) : x / y;
  });
}

Kernel mod(const Node& node) {
  return [sign_of_dividend = node.flag("fmod")](const Tensor& a, const Tensor& b) {
    if (!is_integer(a.scalar_type())) {
      // ATen's vector kernels divide first, and so give NaN where the quotient overflows.
      const Tensor x = a.to(at::kDouble);
      const Tensor y = b.to(at::kDouble);
      // ATen leaves a remainder of zero with the dividend's sign.
      return (sign_of_dividend ? at::fmod(x, y) : at::remainder(x, y).copysign(y)).to(a.scalar_type());
    }
    if (!a.is_cpu()) return sign_of_dividend ? a.fmod(safe_divisor(a, b)) : a.remainder(safe_divisor(a, b));
    return on_integers(a, b, [&]<class T>(T x, T y) {
      require(y != 0, "integer division by zero");
      const T rest = is_minus_one(y) ? 0 : x % y;
      return !sign_of_dividend && rest != 0 && std::cmp_less(rest, 0) != std::cmp_less(y, 0) ? rest + y : rest;
    });
  };
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) {
    require(base != 0, "integer division by zero");
    if (base != 1 && base != -1) return 0;
    return exponent % 2 == 0 ? 1 : base;
  }
  uint64_t result = 1;
  for (auto square = static_cast<uint64_t>(base); exponent > 0; exponent /= 2, square *= square) {
    if (exponent % 2 == 1) result *= square;
  }
  return static_cast<int64_t>(result);
}

// `applies` is a flag on the device: where it is false, the result is not used, and so nothing fails.
Tensor integer_power_on_device(const Tensor& base, const Tensor& exponent, const Tensor& applies) {
  fail_later_if((base == 0) & (exponent < 0) & applies, "integer division by zero");
  return at::pow(base.to(at::kLong), exponent.to(at::kLong)).to(base.scalar_type());
}

// The result has the base's type, whatever the exponent's is.
Tensor power(const Tensor& base, const Tensor& exponent) {
  const at::ScalarType dtype = base.scalar_type();
  if (exponent.scalar_type() == dtype && base.is_floating_point()) {
    const bool squares =
        exponent.dim() == 0 && exponent.is_cpu() && !exponent.requires_grad() && to_double(exponent) == 2;
    return squares ? base * base : at::pow(base, exponent);
  }
  const Tensor wide_exponent = exponent.to(at::kDouble);
  const auto real_power = [&] { return convert(at::pow(base.to(at::kDouble), wide_exponent), dtype); };
  if (!is_integer(dtype)) return real_power();
  if (base.is_cpu() && is_integer(exponent.scalar_type())) return on_integers(base, exponent, integer_power);
  const Tensor is_whole = (wide_exponent.frac() == 0).all();
  if (base.is_cpu()) return is_whole.item<bool>() ? on_integers(base, exponent, integer_power) : real_power();
  return at::where(is_whole, integer_power_on_device(base, exponent, is_whole), real_power());
}

Kernel bit_shift(const Node& node) {
  return [left = node.choice("direction", {"LEFT", "RIGHT"}) == 0](const Tensor& x, const Tensor& amount) {
    if (!x.is_cpu()) return left ? x.bitwise_left_shift(amount) : x.bitwise_right_shift(amount);
    return on_integers(x, amount, [&]<class T>(T bits, T count) -> T {
      // Such a count leaves only the copies of the sign bit that a right shift brings in.
      if (std::cmp_less(count, 0) || count >= 64) return !left && std::cmp_less(bits, 0) ? -1 : 0;
      return left ? bits << count : bits >> count;
    });
  };
}

Tensor add(const Tensor& a, const Tensor& b) { return a + b; }

Tensor mean(const Tensors& inputs) {
  // In double, so that the mean of equal floats is that float.
  const auto add_wide = [](const Tensor& sum, const Tensor& x) { return sum + x.to(at::kDouble); };
  const Tensor sum = std::accumulate(inputs.begin() + 1, inputs.end(), inputs[0].to(at::kDouble), add_wide);
  return (sum / std::ssize(inputs)).to(inputs[0].scalar_type());
}

Tensor where(const Tensor& condition, const Tensor& x, const Tensor& y) { return at::where(condition, x, y); }

}  // namespace

void add_arithmetic_ops(Registry& ops) {
  ops.add("Add", 1, binary(add)).carry(Carry::kBits);
  ops.add("Sub", 1, binary([](const Tensor& a, const Tensor& b) { return a - b; })).carry(Carry::kBits);
  ops.add("Mul", 1, binary(at::mul)).carry(Carry::kBits);
  ops.add("Div", 1, binary(divide));
  ops.add("Mod", 10, mod);
  ops.add("Pow", 1, binary(power));

  ops.add("And", 1, binary(at::logical_and));
  ops.add("Or", 1, binary(at::logical_or));
  ops.add("Xor", 1, binary(at::logical_xor));
  ops.add("BitwiseAnd", 18, binary(at::bitwise_and)).carry(Carry::kBits);
  ops.add("BitwiseOr", 18, binary(at::bitwise_or)).carry(Carry::kBits);
  ops.add("BitwiseXor", 18, binary(at::bitwise_xor)).carry(Carry::kBits);
  ops.add("BitShift", 11, bit_shift);

  ops.add("Equal", 1, binary(at::eq)).carry(Carry::kBits);
  ops.add("Greater", 1, binary(at::gt)).carry(Carry::kOrder);
  ops.add("GreaterOrEqual", 12, binary(at::ge)).carry(Carry::kOrder);
  ops.add("Less", 1, binary(at::lt)).carry(Carry::kOrder);
  ops.add("LessOrEqual", 12, binary(at::le)).carry(Carry::kOrder);
  ops.add("Where", 9, where).carry(Carry::kBits, 1);

  ops.add("Max", 1, variadic(at::maximum)).carry(Carry::kOrder);
  ops.add("Min", 1, variadic(at::minimum)).carry(Carry::kOrder);
  ops.add("Sum", 1, variadic(add)).carry(Carry::kHalfAsFloat);
  ops.add("Mean", 1, mean).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
