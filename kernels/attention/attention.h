// Attention in one kernel, so that the scores never leave the cache.
#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// softmax(query * keys * scale + bias) * values, where the keys are already transposed. The bias may be undefined.
/// The result is undefined if the shapes are not those of attention.
Tensor fused_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& bias, float scale,
                       bool nan_to_zero);

}  // namespace rushlight::kernels
