// rushlight:ChannelAffine: a BatchNormalization that no weights could absorb, with the activation after it.
// The mean is subtracted first: folded into the bias, a large one would cancel.
#include "ops/fast/epilogue.h"
#include "ops/fast/image.h"

namespace rushlight::ops::fast {
namespace {

Tensor by_pixel(Sources sources, const float* means, const Tensor& scale, const simd::Epilogue& steps) {
  static const simd::SpanOp kSubtract = simd::rows().span_op("Sub");
  static const simd::SpanOp kMultiply = simd::rows().span_op("Mul");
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

Kernel channel_affine(const Node& node) {
  return [mean = tensor_attr(node, "mean"), scale = tensor_attr(node, "scale"), epilogue = Epilogue(node)](Call& call) {
    const Tensor& first = call.input(0).tensor();
    const bool is_one_channel = first.dim() == 1 && call.input_count() == 1 && is_float(call.input(0));
    const Sources sources =
        is_one_channel ? Sources(first.unsqueeze(1)) : Sources(call, false, std::max<int64_t>(first.dim(), 2));
    require(sources.shape[1] == scale.numel(), "the input has {} channels, not {}", sources.shape[1], scale.numel());
    const bool has_channels_last = scale.numel() > 1 && std::ranges::any_of(sources.images, is_channels_last);
    const Tensor y = has_channels_last ? by_pixel(sources, floats(mean), scale, epilogue.steps())
                                       : by_plane(sources, floats(mean), scale, epilogue.steps());
    call.set(0, is_one_channel ? y.squeeze(1) : y);
  };
}

}  // namespace

void add_channel_affine(Registry& ops) { add_fused(ops, "ChannelAffine", channel_affine); }

}  // namespace rushlight::ops::fast
