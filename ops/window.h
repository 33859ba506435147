// The sliding window of convolutions and pools.
#pragma once

#include "ops/common.h"
#include "runtime/shapes/geometry.h"

namespace rushlight::ops {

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

}  // namespace rushlight::ops
