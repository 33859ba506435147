#include "runtime/shapes/geometry.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "runtime/shapes/sizes.h"

namespace rushlight {

Ints Geometry::exact_pads() const {
  Ints pads = pads_begin;
  for (size_t i = 0; i < axes(); ++i)
    pads.push_back((output[i] - 1) * strides[i] + extent(i) - input[i] - pads_begin[i]);
  return pads;
}

Tensor Geometry::taps(size_t axis) const {
  const Tensor starts = at::arange(output[axis]) * strides[axis] - pads_begin[axis];
  return starts.unsqueeze(1) + at::arange(kernel[axis]) * dilations[axis];
}

Geometry Geometry::trimmed() const {
  Geometry g = *this;
  for (size_t i = 0; i < axes(); ++i) {
    // The first window reaches the input's end with the most taps, and the last one its beginning with the fewest.
    g.kernel[i] = std::clamp<int64_t>(ceil_div(input[i] + pads_begin[i], dilations[i]), 1, kernel[i]);
    const int64_t last_start = std::max<int64_t>(output[i] - 1, 0) * strides[i] - pads_begin[i];
    const int64_t leading = std::clamp<int64_t>(-last_start / dilations[i], 0, g.kernel[i] - 1);
    g.kernel[i] -= leading;
    g.pads_begin[i] -= leading * dilations[i];
  }
  return g;
}

Ints image_shape(int64_t batch, int64_t channels, at::IntArrayRef spatial) {
  Ints shape{batch, channels};
  shape.insert(shape.end(), spatial.begin(), spatial.end());
  return shape;
}

}  // namespace rushlight
