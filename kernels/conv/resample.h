// One axis of Resize, in one pass that keeps the layout.
#pragma once

#include "runtime/shapes/geometry.h"

namespace rushlight::kernels {

/// The result is undefined unless `x` holds floats, on the host.
Tensor resample(const Tensor& x, int64_t axis, const Taps& taps);

}  // namespace rushlight::kernels
