#pragma once

#include "kernels/conv/image.h"
#include "kernels/product/product.h"

namespace rushlight::kernels {

/// The windows over an image as the left operand of a product: a row for each output pixel. They are read in place,
/// a segment for each row of the window.
class WindowRows {
 public:
  /// `sources` stand side by side along the channels.
  WindowRows(const Tensors& sources, int64_t channels, const Geometry& planar);

  /// So many pixels from `first` on, counted through the batch.
  Rows rows(int64_t first, int64_t count) const;

 private:
  Tensor image_;
  int64_t stride_;  // In bytes, like the two below.
  Ints segments_;
  Tensor offsets_;  // Undefined if the windows are evenly spaced.
};

}  // namespace rushlight::kernels
