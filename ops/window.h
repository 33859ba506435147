// The sliding window of convolutions and pools.
#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// A window placed on an input of known size. Each list has one element for each spatial axis.
struct Geometry {
  Ints input;
  Ints kernel;
  Ints strides;
  Ints dilations;
  Ints pads_begin;
  Ints pads_end;
  Ints output;

  size_t axes() const { return kernel.size(); }
  /// The distance from the first tap to the last, plus one.
  int64_t extent(size_t axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
  /// All beginnings, then what each end needs for the last window to fit exactly. That may be negative.
  Ints exact_pads() const;
  /// [output, kernel]: the input position of each tap along an axis. Those in the padding are out of range.
  Tensor taps(size_t axis) const;
  /// The same windows without the taps that lie in the padding for all of them. A pool's kernel may be far larger
  /// than its input.
  Geometry trimmed() const;
};

/// The window attributes of a node.
class Window {
 public:
  explicit Window(const Node& node);

  /// `shape` is the whole input's: batch, channels, then the spatial axes.
  /// `kernel` is the spatial shape of the weights, if there are any.
  Geometry over(at::IntArrayRef shape, at::IntArrayRef kernel = {}) const;
  /// For an operator that undoes a window: `output` is the larger side, and the pads crop it.
  Geometry transposed_over(at::IntArrayRef shape, at::IntArrayRef kernel = {}) const;

 private:
  enum class AutoPad : uint8_t { kNotSet, kSameUpper, kSameLower, kValid };

  Geometry with_defaults(at::IntArrayRef shape, at::IntArrayRef kernel) const;
  void split_padding(Geometry& geometry, size_t axis, int64_t total) const;

  AutoPad auto_pad_ = AutoPad::kNotSet;
  bool ceil_mode_;
  bool is_pool_;
  Ints kernel_;
  Ints strides_;
  Ints dilations_;
  Ints pads_;
  Ints output_padding_;
  Ints output_shape_;
};

/// Batch and channels, followed by the spatial sizes.
Ints image_shape(int64_t batch, int64_t channels, at::IntArrayRef spatial);

}  // namespace rushlight::ops
