// Conversions between element types, including those that ATen lacks or rounds differently.
#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "rushlight/element_type.h"

namespace rushlight {
namespace {

using Dtype = at::ScalarType;

constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();

// A floating-point format of eight bits or fewer, with a sign.
struct Minifloat {
  enum class Specials : uint8_t { kNone, kNan, kNanAndInfinity, kNanForNegativeZero };

  int mantissa_bits;
  int bias;
  int sign_bit;
  int largest_code;
  Specials specials;

  float decode(int code) const {
    const int magnitude = code & (sign_bit - 1);
    const float sign = (code & sign_bit) ? -1.0F : 1.0F;
    if (specials == Specials::kNanForNegativeZero && code == sign_bit) return kNotANumber;
    if (specials == Specials::kNanAndInfinity && magnitude == largest_code + 1) return sign * HUGE_VALF;
    if (magnitude > largest_code) return kNotANumber;
    const int exponent = std::max(magnitude >> mantissa_bits, 1);
    const int steps = magnitude - ((exponent - 1) << mantissa_bits);
    return sign * std::ldexp(static_cast<float>(steps), exponent - bias - mantissa_bits);
  }

  int encode(double value, bool saturate) const {
    const int sign = std::signbit(value) ? sign_bit : 0;
    const bool unsigned_zero = specials == Specials::kNanForNegativeZero;
    const int nan = unsigned_zero ? sign_bit : sign | (sign_bit - 1);
    // float4 and float6 have no NaN. The standard's tests expect a zero of the other sign.
    if (std::isnan(value)) return specials == Specials::kNone ? sign ^ sign_bit : nan;
    const double magnitude = std::min(std::abs(value), 1e30);
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent)));
    const int code = ((exponent + bias - 1) << mantissa_bits) + steps;
    if (code <= largest_code) return code == 0 && unsigned_zero ? 0 : sign | code;
    if (saturate || specials == Specials::kNone) return sign | largest_code;
    return specials == Specials::kNanAndInfinity ? sign | (largest_code + 1) : nan;
  }
};

std::optional<Minifloat> minifloat(Dtype dtype) {
  using enum Minifloat::Specials;
  switch (element_type_of(dtype)) {
    case ElementType::kFloat8E4M3FN: return Minifloat{3, 7, 0x80, 0x7E, kNan};
    case ElementType::kFloat8E4M3FNUZ: return Minifloat{3, 8, 0x80, 0x7F, kNanForNegativeZero};
    case ElementType::kFloat8E5M2: return Minifloat{2, 15, 0x80, 0x7B, kNanAndInfinity};
    case ElementType::kFloat8E5M2FNUZ: return Minifloat{2, 16, 0x80, 0x7F, kNanForNegativeZero};
    case ElementType::kFloat6E2M3: return Minifloat{3, 1, 0x20, 0x1F, kNone};
    case ElementType::kFloat6E3M2: return Minifloat{2, 3, 0x20, 0x1F, kNone};
    case ElementType::kFloat4E2M1: return Minifloat{1, 1, 0x8, 0x7, kNone};
    default: return std::nullopt;
  }
}

// float8e8m0 is a bare exponent: code c stands for 2^(c - 127), and 255 for NaN.
int encode_exponent(double value, Narrowing narrowing) {
  constexpr int kNanCode = 255;
  if (std::isnan(value)) return kNanCode;
  const double magnitude = std::clamp(std::abs(value), 1e-300, 1e300);
  const int exponent = std::ilogb(magnitude);
  const double fraction = std::ldexp(magnitude, -exponent);
  const bool up = narrowing.exponent_rounding == Narrowing::Round::kUp
                      ? fraction > 1
                      : narrowing.exponent_rounding == Narrowing::Round::kNearest && fraction >= 1.5;
  const int code = exponent + (up ? 1 : 0) + 127;
  if (narrowing.saturate) return std::clamp(code, 0, kNanCode - 1);
  return code < 0 || code >= kNanCode ? kNanCode : code;
}

template <class Encode>
Tensor encode_bytes(const Tensor& tensor, Dtype to, const Encode& encode) {
  const Tensor source = tensor.detach().to(at::kCPU, at::kDouble).contiguous();
  const Tensor codes = at::empty(source.sizes(), at::kByte);
  const auto* first = source.const_data_ptr<double>();
  std::transform(first, first + source.numel(), codes.data_ptr<uint8_t>(),
                 [&](double value) { return static_cast<uint8_t>(encode(value)); });
  return codes.to(tensor.device()).view(to);
}

template <class Decode>
Tensor decode_bytes(const Tensor& tensor, const Decode& decode) {
  const Tensor table = at::empty({256}, at::kFloat);
  for (int code = 0; code < 256; ++code) table.data_ptr<float>()[code] = decode(code);
  return table.to(tensor.device()).take(tensor.view(at::kByte).to(at::kLong));
}

// The same numbers in a type that ATen computes in.
Tensor widen(const Tensor& tensor) {
  const Dtype from = tensor.scalar_type();
  if (const auto format = minifloat(from)) return decode_bytes(tensor, [&](int code) { return format->decode(code); });
  if (from == Dtype::Float8_e8m0fnu) {
    return decode_bytes(tensor, [](int code) { return code == 255 ? kNotANumber : std::ldexp(1.0F, code - 127); });
  }
  return bit_width(from) < 8 ? tensor.view(at::kChar) : tensor;
}

// ATen narrows a double by way of float, which rounds twice. Rounding to odd first makes that exact.
Tensor round_to_odd_float(const Tensor& wide) {
  const Tensor nearest = wide.to(at::kFloat);
  const Tensor back = nearest.to(at::kDouble);
  const Tensor toward_zero = nearest.view(at::kInt) - (back.abs() > wide.abs()).to(at::kInt);
  return at::where((back != wide) & nearest.isfinite(), toward_zero.bitwise_or(1).view(at::kFloat), nearest);
}

}  // namespace

Tensor convert(const Tensor& tensor, at::ScalarType to, Narrowing narrowing) {
  if (tensor.scalar_type() == to) return tensor;
  const Tensor source = widen(tensor);
  if (const auto format = minifloat(to)) {
    return encode_bytes(source, to, [&](double value) { return format->encode(value, narrowing.saturate); });
  }
  if (to == Dtype::Float8_e8m0fnu) {
    return encode_bytes(source, to, [&](double value) { return encode_exponent(value, narrowing); });
  }
  if (const int bits = bit_width(to); bits < 8) {
    const int64_t offset = is_unsigned(to) ? 0 : int64_t{1} << (bits - 1);
    return ((source.to(at::kLong) + offset).bitwise_and((1 << bits) - 1) - offset).to(at::kChar).view(to);
  }
  const bool rounds_twice = bit_width(source.scalar_type()) >= 32 && source.scalar_type() != at::kFloat;
  if ((to == at::kHalf || to == at::kBFloat16) && rounds_twice && !source.requires_grad()) {
    return round_to_odd_float(source.to(at::kDouble)).to(to);
  }
  return source.to(to);
}

}  // namespace rushlight
