#pragma once

#include "ops/window.h"

namespace rushlight::ops {

/// The attributes of Conv and of the operators that are built on it.
struct Convolution {
  Window window;
  int64_t groups;

  explicit Convolution(const Node& node);

  /// Checks that the shapes of the input and the weights fit together.
  Geometry geometry(at::IntArrayRef input, at::IntArrayRef weights) const;
  Geometry transposed_geometry(at::IntArrayRef input, at::IntArrayRef weights) const;

  Tensor operator()(const Tensor& x, const Tensor& weights, const OptionalTensor& bias) const;
  Tensor transposed(const Tensor& x, const Tensor& weights, const OptionalTensor& bias) const;
};

}  // namespace rushlight::ops
