#include "kernels/conv/window_rows.h"

#include <algorithm>

namespace rushlight::kernels {
namespace {

// One row of an image into pixels that lie `channels` apart.
template <class T>
void copy_row(T* out, int64_t channels, const T* in, const Tensor& source) {
  const int64_t count = source.size(1);
  const int64_t columns = source.size(-1);
  const int64_t channel_stride = source.stride(1);
  const int64_t pixel_stride = source.stride(-1);
  if (channel_stride == 1 && pixel_stride == channels && count == channels) {
    std::copy_n(in, columns * channels, out);
    return;
  }
  if (channel_stride == 1) {
    for (int64_t x = 0; x < columns; ++x) std::copy_n(in + x * pixel_stride, count, out + x * channels);
    return;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (pixel_stride == 1) {
      simd::rows().transpose(out, channels, in, channel_stride, count, columns);
      return;
    }
  }
  constexpr int64_t kPixelsAtOnce = 64;  // They stay in cache while their channels are written in turn.
  for (int64_t first = 0; first < columns; first += kPixelsAtOnce) {
    const int64_t end = std::min(first + kPixelsAtOnce, columns);
    for (int64_t c = 0; c < count; ++c) {
#pragma GCC unroll 4
      for (int64_t x = first; x < end; ++x) out[x * channels + c] = in[c * channel_stride + x * pixel_stride];
    }
  }
}

// The sources side by side, channels last, inside a border that reaches as far as the windows do. A word of room
// follows.
template <class T>
Tensor gather_padded(const Tensors& sources, const WindowTable& table, T border) {
  Tensor padded = allocate({element_count(table.padded_shape) + simd::kWord}, sources[0].scalar_type());
  const int64_t height = table.padded_shape[1];
  const int64_t width = table.padded_shape[2];
  const int64_t channels = table.padded_shape[3];
  const Ints& pads = table.corner;
  const int64_t rows = sources[0].dim() == 4 ? sources[0].size(2) : 1;
  const int64_t columns = sources[0].size(-1);
  parallel_ranges(table.padded_shape[0] * height, 2 * width * channels, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* out = padded.data_ptr<T>() + row * width * channels;
      const int64_t source_row = row % height - pads[0];
      const bool is_inside = source_row >= 0 && source_row < rows;
      std::fill_n(out, (is_inside ? pads[1] : width) * channels, border);
      if (!is_inside) continue;
      std::fill(out + (pads[1] + columns) * channels, out + width * channels, border);
      out += pads[1] * channels;
      for (const Tensor& source : sources) {
        copy_row(out, channels,
                 source.const_data_ptr<T>() + row / height * source.stride(0) + source_row * source.stride(-2), source);
        out += source.size(1);
      }
    }
  });
  return padded;
}

}  // namespace

WindowTable::WindowTable(at::IntArrayRef image_shape, const Geometry& planar, at::ScalarType dtype, bool by_taps)
    : corner(planar.pads_begin) {
  const Geometry& g = planar;
  const Ints pads = g.exact_pads();
  const int64_t height = g.input[0] + pads[0] + std::max<int64_t>(pads[2], 0);
  const int64_t width = g.input[1] + pads[1] + std::max<int64_t>(pads[3], 0);
  padded_shape = {image_shape[0], height, width, image_shape[1]};
  is_padded = std::ranges::max(pads) > 0;
  const int64_t pixel = image_shape[1] * static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t line = element_count(padded_shape) == 0 ? 0 : width * pixel;
  stride = pixel * g.strides[1];
  for (int64_t row = 0; row < g.kernel[0]; ++row) {
    for (int64_t column = 0; column < (g.dilations[1] == 1 && !by_taps ? 1 : g.kernel[1]); ++column)
      segments.push_back(row * g.dilations[0] * line + column * g.dilations[1] * pixel);
  }
  const int64_t lines = image_shape[0] * g.output[0];
  if (lines == 1 || (line * g.strides[0] == g.output[1] * stride && height == g.output[0] * g.strides[0])) return;
  offsets.resize(static_cast<size_t>(element_count({lines, g.output[1]})));
  for (int64_t row = 0, *next = offsets.data(); row < lines; ++row) {
    const int64_t first = (row / g.output[0] * height + row % g.output[0] * g.strides[0]) * line;
    for (int64_t column = 0, count = g.output[1], step = stride; column < count; ++column)
      *next++ = first + column * step;
  }
}

WindowRows::WindowRows(const Tensors& sources, const WindowTable& table)
    : table_(table),
      image_(sources.size() == 1 && !table.is_padded && is_channels_last(sources[0])
                 ? sources[0]
                 : gather_padded(sources, table, 0.0F)) {}

WindowRows::WindowRows(const Tensor& bytes, const WindowTable& table, uint8_t zero_point, bool is_overread)
    : table_(table),
      image_(!is_overread && !table.is_padded && is_channels_last(bytes) ? bytes
                                                                         : gather_padded({bytes}, table, zero_point)) {}

Rows WindowRows::rows(int64_t first, int64_t count) const {
  const auto* data = static_cast<const char*>(image_.const_data_ptr());
  if (!table_.offsets.empty()) return {data, count, table_.stride, table_.offsets.data() + first, table_.segments};
  return {data + first * table_.stride, count, table_.stride, nullptr, table_.segments};
}

}  // namespace rushlight::kernels
