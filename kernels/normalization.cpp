#include "kernels/normalization.h"

#include <algorithm>

namespace rushlight::kernels {
namespace {

Tensor by_pixel(Sources sources, const float* means, const Tensor& scale, const simd::Epilogue& steps) {
  static const simd::SpanOp kSubtract = simd::span_op("Sub");
  static const simd::SpanOp kMultiply = simd::span_op("Mul");
  std::vector<std::pair<const float*, int64_t>> parts;
  for (Tensor& image : sources.images) {
    image = to_channels_last(image);
    parts.emplace_back(floats(image), image.size(1));
  }
  const Tensor y = allocate_channels_last(sources.shape);
  const int64_t channels = y.size(1);
  const float* factors = floats(scale);
  parallel_ranges(y.numel() / channels, 2 * channels, [&](int64_t begin, int64_t end) {
    float* out = y.data_ptr<float>() + begin * channels;
    for (int64_t pixel = begin; pixel < end; ++pixel, out += channels) {
      int64_t first = 0;
      for (const auto& [data, count] : parts) {
        kSubtract(out + first, data + pixel * count, means + first, nullptr, count);
        first += count;
      }
      kMultiply(out, out, factors, nullptr, channels);
      simd::rows().finish(out, channels, steps);
    }
  });
  return y;
}

Tensor by_plane(const Sources& sources, const float* means, const Tensor& scale, simd::Epilogue steps) {
  const Tensor x = dense(sources.images.size() == 1 ? sources.images[0] : at::cat(sources.images, 1));
  const Tensor y = allocate(x.sizes());
  const int64_t size = element_count(x.sizes().slice(2));
  const float* shifts = std::exchange(steps.bias, nullptr);
  parallel_ranges(x.size(0) * x.size(1), 2 * size, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const float* in = floats(x) + plane * size;
      float* out = y.data_ptr<float>() + plane * size;
      const float mean = means[plane % x.size(1)];
      const float factor = floats(scale)[plane % x.size(1)];
      const float shift = shifts[plane % x.size(1)];
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) out[i] = (in[i] - mean) * factor + shift;
      simd::rows().finish(out, size, steps);
    }
  });
  return y;
}

}  // namespace

Tensor normalize_channels_last(const Tensor& x, bool centred, float epsilon, const float* scale, const float* bias) {
  const Tensor y = allocate_channels_last(x.sizes());
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / x.size(0) / channels;
  constexpr int64_t kMostVectorsAtOnce = 4;  // Fewer where the threads would otherwise not all have some.
  const int64_t at_once =
      std::min(ceil_div(x.size(0) * channels, simd::kMaxLanes * thread_count()), kMostVectorsAtOnce) * simd::kMaxLanes;
  const int64_t groups = ceil_div(channels, at_once);
  parallel_ranges(x.size(0) * groups, 2 * at_once * pixels, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % groups * at_once;
      const int64_t offset = task / groups * channels * pixels + first;
      simd::rows().normalize_columns(y.data_ptr<float>() + offset, floats(x) + offset, pixels, channels,
                                     std::min(at_once, channels - first), centred, epsilon,
                                     scale ? scale + first : nullptr, bias ? bias + first : nullptr);
    }
  });
  return y;
}

Tensor normalize_planes(const Tensor& x, float epsilon, const float* scale, const float* bias) {
  const Tensor y = allocate(x.sizes());
  const int64_t size = x.numel() / x.size(0) / x.size(1);
  parallel_ranges(x.size(0) * x.size(1), 2 * size, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      float* out = y.data_ptr<float>() + plane * size;
      simd::rows().normalize(out, floats(x) + plane * size, size, true, epsilon, nullptr, nullptr);
      const float factor = scale[plane % x.size(1)];
      const float shift = bias[plane % x.size(1)];
      if (factor == 1 && shift == 0) continue;  // As in an exported group normalization.
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) out[i] = out[i] * factor + shift;
    }
  });
  return y;
}

Tensor channel_affine(const Sources& sources, const float* means, const Tensor& scale, const simd::Epilogue& steps) {
  const bool has_channels_last = scale.numel() > 1 && std::ranges::any_of(sources.images, is_channels_last);
  return has_channels_last ? by_pixel(sources, means, scale, steps) : by_plane(sources, means, scale, steps);
}

}  // namespace rushlight::kernels
