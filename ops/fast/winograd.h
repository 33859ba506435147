#pragma once

#include "ops/fast/image.h"

namespace rushlight::ops::fast {

/// A 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
class Winograd {
 public:
  /// Whether it applies, and has enough tiles and channels to pay for its transforms and its larger weights.
  static bool pays(const Geometry& geometry, int64_t batch, int64_t inputs, int64_t outputs);

  /// `weights` is [outputs, inputs, 3, 3].
  explicit Winograd(const Tensor& weights);

  /// `sources` are channels-last images that stand side by side along the channels. Returns false if it met
  /// NaN or infinity, which the transforms spread over a tile; `y` must then be computed in another way.
  bool operator()(const Tensors& sources, const Tensor& y, const Geometry& geometry,
                  const simd::Epilogue& epilogue) const;

 private:
  int64_t inputs_;
  int64_t outputs_;
  Tensor packed_;  // A matrix for each of the 36 points of a tile.
};

}  // namespace rushlight::ops::fast
