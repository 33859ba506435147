// Normalizations of floats. A scale or a bias may be null, except where it says otherwise.
#pragma once

#include "kernels/conv/image.h"

namespace rushlight::kernels {

/// Calls `function(out, row, width)` for each row of the last axis. `passes` is how often it goes over a row.
template <class Function>
Tensor map_rows(const Tensor& given, int64_t passes, const Function& function) {
  const Tensor x = dense(given);
  Tensor y = allocate(x.sizes());
  const int64_t width = x.size(-1);
  const float* in = floats(x);
  auto* out = y.data_ptr<float>();
  parallel_ranges(x.numel() / width, passes * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) function(out + row * width, in + row * width, width);
  });
  return y;
}

/// Over all spatial axes. An image or a signal between two convolutions has its channels innermost, and can stay so.
Tensor normalize_channels_last(const Tensor& x, bool centred, float epsilon, const float* scale = nullptr,
                               const float* bias = nullptr);
/// The same for a contiguous image. It needs the scale and the bias.
Tensor normalize_planes(const Tensor& x, float epsilon, const float* scale, const float* bias);

/// (x - mean) * scale for each channel, and then `steps`, which have a bias. The mean is subtracted first: folded into
/// the bias, a large one would cancel.
Tensor channel_affine(const Sources& sources, const float* means, const Tensor& scale, const simd::Epilogue& steps);

}  // namespace rushlight::kernels
