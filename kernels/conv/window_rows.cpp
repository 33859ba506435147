#include "kernels/conv/window_rows.h"

#include <algorithm>

namespace rushlight::kernels {
namespace {

// The sources side by side, channels last, inside a border of zeros that reaches as far as the windows do.
Tensor gather_padded(const Tensors& sources, int64_t channels, const Geometry& g) {
  const Ints pads = g.exact_pads();
  const int64_t height = g.input[0] + pads[0] + pads[2];
  const int64_t width = g.input[1] + pads[1] + pads[3];
  const int64_t columns = std::clamp<int64_t>(width - pads[1], 0, g.input[1]);
  Tensor padded = allocate({sources[0].size(0), height, width, channels});
  parallel_ranges(padded.size(0) * height, 2 * width * channels, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* out = padded.data_ptr<float>() + row * width * channels;
      const int64_t source_row = row % height - pads[0];
      const bool is_inside = source_row >= 0 && source_row < g.input[0] && columns > 0;
      std::fill_n(out, (is_inside ? pads[1] : width) * channels, 0.0F);
      if (!is_inside) continue;
      std::fill(out + (pads[1] + columns) * channels, out + width * channels, 0.0F);
      out += pads[1] * channels;
      for (const Tensor& source : sources) {
        const float* in = floats(source) + row / height * source.stride(0) + source_row * source.stride(-2);
        const int64_t count = source.size(1);
        const int64_t channel_stride = source.stride(1);
        const int64_t pixel_stride = source.stride(-1);
        if (channel_stride == 1 && pixel_stride == channels && count == channels) {
          std::copy_n(in, columns * channels, out);
        } else if (channel_stride == 1) {
          for (int64_t x = 0; x < columns; ++x) std::copy_n(in + x * pixel_stride, count, out + x * channels);
        } else if (pixel_stride == 1) {
          simd::rows().transpose(out, channels, in, channel_stride, count, columns);
        } else {
          for (int64_t c = 0; c < count; ++c) {
            for (int64_t x = 0; x < columns; ++x) out[x * channels + c] = in[c * channel_stride + x * pixel_stride];
          }
        }
        out += count;
      }
    }
  });
  return padded;
}

}  // namespace

WindowRows::WindowRows(const Tensors& sources, int64_t channels, const Geometry& planar) {
  const Geometry& g = planar;
  const bool in_place = sources.size() == 1 && std::ranges::max(g.exact_pads()) <= 0 && is_channels_last(sources[0]);
  image_ = in_place ? sources[0] : gather_padded(sources, channels, g);
  const int64_t height = in_place ? g.input[0] : image_.size(1);
  const int64_t pixel = channels * int64_t{sizeof(float)};
  const int64_t line = (in_place ? g.input[1] : image_.size(2)) * pixel;
  stride_ = pixel * g.strides[1];
  for (int64_t row = 0; row < g.kernel[0]; ++row) {
    for (int64_t column = 0; column < (g.dilations[1] == 1 ? 1 : g.kernel[1]); ++column) {
      segments_.push_back(row * g.dilations[0] * line + column * g.dilations[1] * pixel);
    }
  }
  if (line * g.strides[0] == g.output[1] * stride_ && height == g.output[0] * g.strides[0]) return;
  offsets_ = allocate({image_.size(0) * g.output[0], g.output[1]}, at::kLong);
  auto* next = offsets_.data_ptr<int64_t>();
  for (int64_t row = 0; row < offsets_.size(0); ++row) {
    const int64_t first = (row / g.output[0] * height + row % g.output[0] * g.strides[0]) * line;
    for (int64_t column = 0, count = g.output[1], step = stride_; column < count; ++column)
      *next++ = first + column * step;
  }
}

Rows WindowRows::rows(int64_t first, int64_t count) const {
  const auto* data = static_cast<const char*>(image_.const_data_ptr());
  if (offsets_.defined()) return {data, count, stride_, offsets_.const_data_ptr<int64_t>() + first, segments_};
  return {data + first * stride_, count, stride_, nullptr, segments_};
}

}  // namespace rushlight::kernels
