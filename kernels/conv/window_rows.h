#pragma once

#include "kernels/conv/image.h"
#include "kernels/product/product.h"

namespace rushlight::kernels {

/// Where the windows lie in channels-last images of one shape, once those have their padding around them.
struct WindowTable {
  /// A segment is a row of the window, unless that is dilated or `by_taps` is set. Then it is one pixel.
  WindowTable(at::IntArrayRef image_shape, const Geometry& planar, at::ScalarType dtype = at::kFloat,
              bool by_taps = false);

  size_t bytes() const { return (offsets.size() + segments.size()) * sizeof(int64_t); }

  Ints padded_shape;  ///< Batch, height, width and channels.
  Ints corner;        ///< The row and the column at which the image starts in it.
  bool is_padded;
  int64_t stride;  ///< In bytes, like the two below.
  Ints segments;
  Ints offsets;  ///< Empty if the windows are evenly spaced.
};

/// The windows over an image as the left operand of a product: a row for each output pixel. They are read in place,
/// a segment for each row of the window.
class WindowRows {
 public:
  /// `sources` stand side by side along the channels. The table must outlive this.
  WindowRows(const Tensors& sources, const WindowTable& table);
  /// For uint8, whose padding is the zero point. With `is_overread`, a segment may be read up to a whole word.
  WindowRows(const Tensor& bytes, const WindowTable& table, uint8_t zero_point, bool is_overread);

  /// So many pixels from `first` on, counted through the batch.
  Rows rows(int64_t first, int64_t count) const;

 private:
  const WindowTable& table_;
  Tensor image_;
};

}  // namespace rushlight::kernels
