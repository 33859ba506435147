#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// The mean of each channel of a channels-last image, as an image of one pixel.
Tensor global_average(const Tensor& x);

}  // namespace rushlight::kernels
