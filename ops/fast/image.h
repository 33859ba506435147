// Channels-last images, and windows over them.
#pragma once

#include "ops/fast/common.h"
#include "ops/window.h"

namespace rushlight::ops::fast {

/// An uninitialized float tensor [batch, channels, ...] whose channels are innermost in memory.
Tensor allocate_channels_last(at::IntArrayRef shape);
bool is_channels_last(const Tensor& x);
Tensor to_channels_last(const Tensor& x);

/// A window of one axis as one of two, whose first has size 1.
Geometry as_planar(Geometry geometry);

/// Runs a depthwise or pooling kernel over channels-last `x` into `y`. The padding reads as `fill`.
void slide_stencil(const Tensor& x, const Tensor& y, const Geometry& planar, float fill,
                   void (*kernel)(const simd::StencilRow&), const float* weights = nullptr,
                   const simd::Epilogue& epilogue = {});

}  // namespace rushlight::ops::fast
