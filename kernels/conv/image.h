// Channels-last images, and windows over them.
#pragma once

#include "kernels/common.h"
#include "runtime/shapes/geometry.h"

namespace rushlight::kernels {

/// An uninitialized tensor [batch, channels, ...] whose channels are innermost in memory.
Tensor allocate_channels_last(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat);
bool is_channels_last(const Tensor& x);
Tensor to_channels_last(const Tensor& x);

/// Images that stand side by side along the channels.
struct Sources {
  Tensors images;
  Ints shape;  ///< Of them all together.

  explicit Sources(const Tensor& image) : images{image}, shape(image.sizes().vec()) {}
  /// They must be floats of this rank.
  Sources(Tensors parts, int64_t rank);

  /// As one channels-last image.
  Tensor joined() const;
};

/// A window of one axis as one of two, whose first has size 1.
Geometry as_planar(Geometry geometry);

/// The last rows of an image that were made for a window, which is done with the earlier ones.
class RowRing {
 public:
  RowRing(const Geometry& planar, int64_t channels)
      : row_size_(element_count({planar.input[1], channels})),
        held_(static_cast<size_t>(std::min(planar.extent(0), planar.input[0])), -1),
        rows_(element_count({std::ssize(held_), row_size_})) {}

  /// Calls `make(destination)` unless the row is still held.
  template <class Make>
  const float* get(int64_t row, const Make& make) {
    const int64_t slot = row % std::ssize(held_);
    float* data = rows_.data() + slot * row_size_;
    if (std::exchange(held_[static_cast<size_t>(slot)], row) != row) make(data);
    return data;
  }

 private:
  int64_t row_size_;
  Ints held_;  // The row in each slot.
  Scratch rows_;
};

/// A depthwise or pooling kernel on channels-last images. Each thread needs a copy of its own.
class Stencil {
 public:
  using RowKernel = void (*)(const simd::StencilRow&);

  /// The padding reads as `fill`. The geometry must outlive the stencil.
  Stencil(const Geometry& planar, int64_t channels, float fill, RowKernel kernel, const float* weights = nullptr);

  /// Writes one row of the output to `out`. `source` finds a row of the input. Rows count on through the batch.
  void write_row(int64_t row, c10::function_ref<const float*(int64_t)> source, float* out,
                 const simd::Epilogue& epilogue);
  /// Writes all of `y`, on several threads.
  void slide(const Tensor& x, const Tensor& y, const simd::Epilogue& epilogue = {}) const;
  /// The same over uint8 less a zero point, which are widened a few rows at a time, in cache. `finish(row, results)`
  /// takes each row of the output.
  void slide_over_bytes(const Tensor& x, int32_t zero_point,
                        c10::function_ref<void(int64_t, const float*)> finish) const;

 private:
  const Geometry& g_;
  RowKernel kernel_;
  const float* weights_;
  Floats padding_;  // One pixel.
  int64_t table_width_;
  std::vector<const float*> table_;
};

}  // namespace rushlight::kernels
