#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// Spreads a scale or zero point over `x`: per tensor, along `axis`, or in blocks along it.
Tensor spread_parameter(const Tensor& parameter, const Tensor& x, int64_t axis, int64_t block_size = 0);

/// Rounds what has been divided by its scale, adds the zero point (if defined), and saturates to `to`.
Tensor quantize(const Tensor& scaled, const Tensor& zero_point, at::ScalarType to, bool saturate = true);
/// `x` less its zero point (if defined), in a real type.
Tensor centre(const Tensor& x, const Tensor& zero_point, at::ScalarType dtype);

/// The scale and zero point with which DynamicQuantizeLinear covers this range, widened to include 0.
std::pair<float, uint8_t> dynamic_parameters(float low, float high);
std::tuple<Tensor, Tensor, Tensor> dynamic_quantize(const Tensor& x);

/// The exact product of two quantized matrices less their zero points, as doubles.
/// A zero point of rank 1 goes by the rows of `a` and by the columns of `b`.
Tensor centred_product(const Tensor& a, const Tensor& b, const OptionalTensor& a_zero, const OptionalTensor& b_zero);

}  // namespace rushlight::ops
