#include "kernels/conv/pool.h"

#include "kernels/simd/bytes.h"

namespace rushlight::kernels {

Tensor window_maxima(const Tensor& x, const Geometry& geometry) {
  const Tensor y = allocate_channels_last(image_shape(x.size(0), x.size(1), geometry.output), x.scalar_type());
  const Geometry planar = as_planar(geometry);
  const Stencil stencil(planar, x.size(1), -HUGE_VALF, simd::images().max_pool);
  if (x.scalar_type() == at::kFloat) {
    stencil.slide(x, y);
  } else {
    stencil.slide_over_bytes(x, 0, [&, size = planar.output[1] * x.size(1)](int64_t row, const float* maxima) {
      simd::bytes().narrow(y.data_ptr<uint8_t>() + row * size, maxima, size);
    });
  }
  return y;
}

Tensor global_average(const Tensor& x) {
  // Adding up the parts is left to one thread, so each must be worth that.
  constexpr int64_t kLeastPixelsOfAPart = 24;
  constexpr int64_t kChannelsAtOnce = 256;
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / x.size(0) / channels;
  // The threads divide the pixels as the layer before did, so that each reads what is in its own cache.
  const int64_t parts = std::max<int64_t>(std::min(thread_count() / x.size(0), pixels / kLeastPixelsOfAPart), 1);
  const int64_t groups = ceil_div(channels, kChannelsAtOnce);
  Doubles sums(static_cast<size_t>(x.size(0) * parts * channels));
  parallel_ranges(x.size(0) * parts * groups, 2 * pixels / parts * channels / groups, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / groups;
      const int64_t channel = task % groups * kChannelsAtOnce;
      const int64_t first = part * pixels / parts;  // The pixels count on through the batch.
      simd::rows().add_columns(sums.data() + part * channels + channel, floats(x) + first * channels + channel,
                               (part + 1) * pixels / parts - first, channels,
                               std::min(kChannelsAtOnce, channels - channel));
    }
  });
  Tensor y = allocate(image_shape(x.size(0), channels, Ints(x.sizes().size() - 2, 1)));
  for (int64_t image = 0; image < x.size(0); ++image) {
    double* totals = sums.data() + image * parts * channels;
    for (int64_t part = 1; part < parts; ++part)
      std::transform(totals, totals + channels, totals + part * channels, totals, std::plus{});
    float* means = y.data_ptr<float>() + image * channels;
#pragma omp simd
    for (int64_t i = 0; i < channels; ++i) means[i] = static_cast<float>(totals[i] / static_cast<double>(pixels));
  }
  return y;
}

}  // namespace rushlight::kernels
