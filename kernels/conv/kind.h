#pragma once

#include "rushlight/tensor.h"

namespace rushlight::kernels {

/// The first two kinds have one or two axes, and are not transposed.
enum class ConvolutionKind : uint8_t { kDense, kDepthwise, kOther };

inline ConvolutionKind kind_of(at::IntArrayRef weight_shape, int64_t groups, bool is_transposed) {
  if (is_transposed || weight_shape.size() > 4) return ConvolutionKind::kOther;
  if (groups == 1) return ConvolutionKind::kDense;
  return groups == weight_shape[0] && weight_shape[1] == 1 ? ConvolutionKind::kDepthwise : ConvolutionKind::kOther;
}

}  // namespace rushlight::kernels
