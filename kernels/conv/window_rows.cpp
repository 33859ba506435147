#include "kernels/conv/window_rows.h"

#include <algorithm>

namespace rushlight::kernels {
namespace {

// The sources side by side, channels last, inside a border of zeros that reaches as far as the windows do.
Tensor gather_padded(const Tensors& sources, const WindowTable& table) {
  Tensor padded = allocate(table.padded_shape);
  const int64_t height = padded.size(1);
  const int64_t width = padded.size(2);
  const int64_t channels = padded.size(3);
  const Ints& pads = table.corner;
  const int64_t rows = sources[0].dim() == 4 ? sources[0].size(2) : 1;
  const int64_t columns = sources[0].size(-1);
  parallel_ranges(padded.size(0) * height, 2 * width * channels, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* out = padded.data_ptr<float>() + row * width * channels;
      const int64_t source_row = row % height - pads[0];
      const bool is_inside = source_row >= 0 && source_row < rows;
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

WindowTable::WindowTable(at::IntArrayRef image_shape, const Geometry& planar) : corner(planar.pads_begin) {
  const Geometry& g = planar;
  const Ints pads = g.exact_pads();
  const int64_t height = g.input[0] + pads[0] + std::max<int64_t>(pads[2], 0);
  const int64_t width = g.input[1] + pads[1] + std::max<int64_t>(pads[3], 0);
  padded_shape = {image_shape[0], height, width, image_shape[1]};
  is_padded = std::ranges::max(pads) > 0;
  const int64_t pixel = image_shape[1] * simd::kWord;
  const int64_t line = element_count(padded_shape) == 0 ? 0 : width * pixel;
  stride = pixel * g.strides[1];
  for (int64_t row = 0; row < g.kernel[0]; ++row) {
    for (int64_t column = 0; column < (g.dilations[1] == 1 ? 1 : g.kernel[1]); ++column)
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
      image_(sources.size() == 1 && !table.is_padded && is_channels_last(sources[0]) ? sources[0]
                                                                                     : gather_padded(sources, table)) {}

Rows WindowRows::rows(int64_t first, int64_t count) const {
  const auto* data = static_cast<const char*>(image_.const_data_ptr());
  if (!table_.offsets.empty()) return {data, count, table_.stride, table_.offsets.data() + first, table_.segments};
  return {data + first * table_.stride, count, table_.stride, nullptr, table_.segments};
}

}  // namespace rushlight::kernels
