// What Resize and the sampling operators share.
#pragma once

#include "ops/common.h"
#include "runtime/shapes/geometry.h"

namespace rushlight::ops {

/// The weight of a sample at this distance, for a triangle filter and for Keys' cubic with coefficient `a`.
inline Tensor linear_weight(const Tensor& distance) { return (1 - distance.abs()).clamp_min(0); }
inline Tensor cubic_weight(const Tensor& distance, double a) {
  const Tensor d = distance.abs().clamp_max(2);
  return at::where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a);
}

/// Applies a weighted sum to a tensor of any numeric type. Integers are rounded and saturated.
template <class Blend>
Tensor blend_as_real(const Tensor& x, const Blend& blend) {
  const at::ScalarType dtype = x.scalar_type();
  if (x.is_complex()) return at::complex(blend(at::real(x)), blend(at::imag(x)));
  if (is_real(dtype)) return blend(x.to(at::promote_types(dtype, at::kFloat))).to(dtype);
  const double range = std::ldexp(1.0, bit_width(dtype));
  const double lowest = is_unsigned(dtype) ? 0 : -range / 2;
  const double highest = std::floor(std::nextafter(lowest + range, 0));
  return convert(blend(convert(x, at::kDouble)).round().clamp(lowest, highest), dtype);
}

}  // namespace rushlight::ops
