#include "ops/fast/image.h"

namespace rushlight::ops::fast {
namespace {

at::DimVector channels_last_strides(at::IntArrayRef shape) {
  at::DimVector strides(shape.size(), 1);
  int64_t stride = shape[1];
  for (size_t axis = shape.size(); axis-- > 2; stride *= shape[axis]) strides[axis] = stride;
  strides[0] = stride;
  return strides;
}

}  // namespace

Tensor allocate_channels_last(at::IntArrayRef shape) {
  Tensor image = allocate(shape);
  image.unsafeGetTensorImpl()->set_sizes_and_strides(shape, channels_last_strides(shape));
  return image;
}

bool is_channels_last(const Tensor& x) {
  const at::DimVector strides = channels_last_strides(x.sizes());
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (x.sizes()[axis] != 1 && x.strides()[axis] != strides[axis]) return false;
  }
  return true;
}

Tensor to_channels_last(const Tensor& x) {
  return is_channels_last(x) ? x : allocate_channels_last(x.sizes()).copy_(x);
}

Geometry as_planar(Geometry g) {
  if (g.axes() != 1) return g;
  for (Ints* list : {&g.input, &g.kernel, &g.strides, &g.dilations, &g.output}) list->insert(list->begin(), 1);
  for (Ints* list : {&g.pads_begin, &g.pads_end}) list->insert(list->begin(), 0);
  return g;
}

void slide_stencil(const Tensor& x, const Tensor& y, const Geometry& g, float fill,
                   void (*kernel)(const simd::StencilRow&), const float* weights, const simd::Epilogue& epilogue) {
  constexpr int64_t kPixels = simd::StencilRow::kPixels;
  const int64_t channels = x.size(1);
  const int64_t row_size = g.output[1] * channels;
  const Floats padding(static_cast<size_t>(channels), fill);
  const int64_t table_width = (ceil_div(g.output[1], kPixels) * kPixels - 1) * g.strides[1] + g.extent(1);
  element_count({g.kernel[0], table_width, sizeof(float*)});
  const int64_t inside = std::clamp<int64_t>(table_width - g.pads_begin[1], 0, g.input[1]);
  parallel_ranges(x.size(0) * g.output[0], 2 * row_size, [&](int64_t begin, int64_t end) {
    std::vector<const float*> table(static_cast<size_t>(g.kernel[0] * table_width), padding.data());
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t tap = 0; tap < g.kernel[0]; ++tap) {
        const int64_t source_row = row % g.output[0] * g.strides[0] + tap * g.dilations[0] - g.pads_begin[0];
        const bool is_inside = source_row >= 0 && source_row < g.input[0];
        const float* first = is_inside
                                 ? floats(x) + (row / g.output[0] * g.input[0] + source_row) * g.input[1] * channels
                                 : padding.data();
        const float** pixels = table.data() + tap * table_width + g.pads_begin[1];
        for (int64_t i = 0; i < inside; ++i) pixels[i] = first + i * (is_inside ? channels : 0);
      }
      kernel({table.data(), table_width, g.kernel[0], g.kernel[1], g.strides[1], g.dilations[1], channels, weights,
              y.data_ptr<float>() + row * row_size, g.output[1], epilogue.at(row * row_size, 0)});
    }
  });
}

}  // namespace rushlight::ops::fast
