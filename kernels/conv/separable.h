// A depthwise convolution with the dense one before it, the 1x1 after it, or both.
// Large images go through them row by row, so that the wide values between them never leave the cache.
#pragma once

#include "kernels/conv/convolver.h"

namespace rushlight::kernels {

struct SeparableStage {
  const Convolver* convolver;
  std::shared_ptr<const Convolver::Prepared> prepared;
  simd::Epilogue steps;
};

/// Whether going row by row is faster than one convolution after the other.
bool pays_by_rows(std::span<const SeparableStage> stages);
void convolve_by_rows(const Sources& sources, std::span<const SeparableStage> stages, const Tensor& y);

}  // namespace rushlight::kernels
