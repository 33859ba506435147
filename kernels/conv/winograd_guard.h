// Where Winograd's convolution is accurate enough.
//
// Its rounding error at an output follows from all 6x6 pixels of the tile and all nine taps, and not from the output's
// own terms. It is kept below 1e-4 of the sum of |w * x| over the output's window by two tests. At load, each filter
// must have few small weights, so that any handful of them is about as large as the rest. In a run, each window must
// hold a handful of elements that are not small beside the whole tile, and in more channels than any filter is deaf to.
#pragma once

#include "kernels/product/product.h"

namespace rushlight::kernels {

class WinogradGuard {
 public:
  /// `taps` are the weights of a 3x3 convolution, packed tap by tap.
  explicit WinogradGuard(const Panels& taps);

  bool accepts_weights() const { return accepts_weights_; }
  /// How much each input channel counts: the typical size of its weights, as a share of the largest such.
  const float* channel_weights() const { return channel_weights_.data(); }

  /// The 36 pixels of a tile in one of the images that stand side by side along the channels.
  struct Part {
    std::array<const float*, 36> pixels;
    int64_t channels;
  };
  /// `energy` is what transforming the parts returned. The tile has `height` by `width` outputs.
  bool accepts_tile(std::span<const Part> parts, float energy, int64_t height, int64_t width) const;

 private:
  Floats channel_weights_;
  float weak_terms_ = 0;  // So many elements of a block of 2x2 pixels may meet only weak weights in some filter.
  bool accepts_weights_ = false;
};

}  // namespace rushlight::kernels
