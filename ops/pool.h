#pragma once

#include "ops/window.h"

namespace rushlight::ops {

Tensor max_pool(const Tensor& x, const Geometry& geometry);
Tensor average_pool(const Tensor& x, const Geometry& geometry, bool count_pads);
/// How many taps an average counts in each window along an axis.
Ints pooled_counts(const Geometry& geometry, size_t axis, bool count_pads);
Tensor global_average_pool(const Tensor& x);

}  // namespace rushlight::ops
