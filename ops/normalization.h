#pragma once

#include "ops/common.h"

namespace rushlight::ops {

struct Normalized {
  Tensor y;
  Tensor mean;  ///< Undefined without centring.
  Tensor inverse_deviation;
};

/// Normalizes over all axes from `axis` on, in float or wider, then applies a scale and a bias that broadcast.
/// Without `centred` this is RMS normalization.
Normalized layer_normalize(const Tensor& x, int64_t axis, double epsilon, bool centred,
                           const OptionalTensor& scale = {}, const OptionalTensor& bias = {});

}  // namespace rushlight::ops
