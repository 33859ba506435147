#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// softmax(query * keys * scale + bias) * values on an accelerator, with NaN where those operators give it.
Tensor device_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& bias, float scale,
                        bool nan_to_zero);

}  // namespace rushlight::kernels
