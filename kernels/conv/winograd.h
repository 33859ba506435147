#pragma once

#include "kernels/conv/image.h"
#include "kernels/conv/winograd_guard.h"

namespace rushlight::kernels {

/// A 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
class Winograd {
 public:
  /// Whether it applies, and has enough tiles and channels to pay for its transforms.
  static bool pays(const Geometry& geometry, int64_t batch, int64_t inputs, int64_t outputs);

  /// `sources` stand side by side along the channels. `taps` are the weights, packed tap by tap, and the same in each
  /// call. Tiles for which it is not accurate enough are computed directly. Returns false, having done nothing, if that
  /// is so for the whole image.
  bool operator()(Tensors sources, const Panels& taps, const Tensor& y, const Geometry& geometry,
                  const simd::Epilogue& epilogue) const;

 private:
  Lazy<WinogradGuard> guard_;
  Lazy<Tensor> transformed_;  // A matrix for each of the 36 points of a tile.
};

}  // namespace rushlight::kernels
