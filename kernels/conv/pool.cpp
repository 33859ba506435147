#include "kernels/conv/pool.h"

#include "runtime/shapes/geometry.h"

namespace rushlight::kernels {

Tensor global_average(const Tensor& x) {
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / x.size(0) / channels;
  // The threads divide the pixels as the layer before did, so that each reads what is in its own cache.
  const int64_t parts = x.size(0) == 1 ? std::min<int64_t>(at::get_num_threads(), pixels) : 1;
  Doubles sums(static_cast<size_t>(x.size(0) * parts * channels));
  parallel_ranges(x.size(0) * parts, pixels / parts * channels, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * pixels / parts;
      simd::rows().add_columns(sums.data() + i * channels, floats(x) + first * channels,
                               (i + 1) * pixels / parts - first, channels, channels);
    }
  });
  Tensor y = allocate(image_shape(x.size(0), channels, Ints(x.sizes().size() - 2, 1)));
  auto* means = y.data_ptr<float>();
  // There are several parts only if there is one image.
  for (int64_t i = 0, count = y.numel(); i < count; ++i) {
    double sum = 0;
    for (int64_t part = 0; part < parts; ++part) sum += sums[static_cast<size_t>(part * channels + i)];
    means[i] = static_cast<float>(sum / static_cast<double>(pixels));
  }
  return y;
}

}  // namespace rushlight::kernels
