// Where the elements of an image come from. Plain and tuned kernels both go by these.
#pragma once

#include "rushlight/tensor.h"

namespace rushlight {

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

/// Batch and channels, followed by the spatial sizes.
Ints image_shape(int64_t batch, int64_t channels, at::IntArrayRef spatial);

/// What each position along a resized axis is made of. Both are [taps, positions], on the host.
struct Taps {
  Tensor sources;
  Tensor weights;  ///< Doubles; undefined if the one source is copied.
};

}  // namespace rushlight
