#pragma once

#include "kernels/conv/image.h"

namespace rushlight::kernels {

/// The largest in each window over a channels-last image of floats or uint8. The output is not empty.
Tensor window_maxima(const Tensor& x, const Geometry& geometry);

/// The mean of each channel of a channels-last image, as an image of one pixel.
Tensor global_average(const Tensor& x);

}  // namespace rushlight::kernels
