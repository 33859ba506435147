#pragma once

#include "ops/window.h"

namespace rushlight::ops {

Tensor max_pool(const Tensor& x, const Geometry& geometry);
Tensor average_pool(const Tensor& x, const Geometry& geometry, bool count_pads);
Tensor global_average_pool(const Tensor& x);

}  // namespace rushlight::ops
