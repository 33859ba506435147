// One axis of Resize, in one pass that keeps the layout.
#pragma once

#include "ops/interpolation.h"

namespace rushlight::ops::fast {

bool can_resample(const Tensor& x);
Tensor resample(const Tensor& x, int64_t axis, const Taps& taps);

}  // namespace rushlight::ops::fast
