#include "kernels/conv/image.h"

#include "kernels/simd/bytes.h"

namespace rushlight::kernels {
namespace {

at::DimVector channels_last_strides(at::IntArrayRef shape) {
  at::DimVector strides(shape.size(), 1);
  int64_t stride = shape[1];
  for (size_t axis = shape.size(); axis-- > 2; stride *= shape[axis]) strides[axis] = stride;
  strides[0] = stride;
  return strides;
}

}  // namespace

Tensor allocate_channels_last(at::IntArrayRef shape, at::ScalarType dtype) {
  Tensor image = allocate(shape, dtype);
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
  return is_channels_last(x) ? x : allocate_channels_last(x.sizes(), x.scalar_type()).copy_(x);
}

Sources::Sources(Tensors parts, int64_t rank) : images(std::move(parts)) {
  const auto is_empty = [](const Tensor& image) { return image.numel() == 0; };
  if (!std::ranges::all_of(images, is_empty)) std::erase_if(images, is_empty);  // As Concat does.
  for (const Tensor& image : images) {
    require(image.scalar_type() == at::kFloat && image.dim() == rank, "the input must be float, of rank {}", rank);
    const bool is_first = shape.empty();
    const int64_t channels = is_first ? 0 : std::exchange(shape[1], image.size(1));
    require(is_first || image.sizes() == shape, "the concatenated inputs differ in shape");
    shape = image.sizes().vec();
    shape[1] += channels;
  }
}

Tensor Sources::joined() const { return to_channels_last(images.size() == 1 ? images[0] : at::cat(images, 1)); }

Geometry as_planar(Geometry g) {
  if (g.axes() != 1) return g;
  for (Ints* list : {&g.input, &g.kernel, &g.strides, &g.dilations, &g.output}) list->insert(list->begin(), 1);
  for (Ints* list : {&g.pads_begin, &g.pads_end}) list->insert(list->begin(), 0);
  return g;
}

Stencil::Stencil(const Geometry& planar, int64_t channels, float fill, RowKernel kernel, const float* weights)
    : g_(planar), kernel_(kernel), weights_(weights), padding_(static_cast<size_t>(channels), fill) {
  constexpr int64_t kPixels = simd::StencilRow::kPixels;
  table_width_ = (ceil_div(g_.output[1], kPixels) * kPixels - 1) * g_.strides[1] + g_.extent(1);
  element_count({g_.kernel[0], table_width_, sizeof(float*)});
}

void Stencil::write_row(int64_t row, c10::function_ref<const float*(int64_t)> source, float* out,
                        const simd::Epilogue& epilogue) {
  const Geometry& g = g_;
  const int64_t channels = std::ssize(padding_);
  const int64_t inside = std::clamp<int64_t>(table_width_ - g.pads_begin[1], 0, g.input[1]);
  table_.resize(static_cast<size_t>(g.kernel[0] * table_width_), padding_.data());
  for (int64_t tap = 0; tap < g.kernel[0] && inside > 0; ++tap) {
    const int64_t source_row = row % g.output[0] * g.strides[0] + tap * g.dilations[0] - g.pads_begin[0];
    const bool is_inside = source_row >= 0 && source_row < g.input[0];
    const float* first = is_inside ? source(row / g.output[0] * g.input[0] + source_row) : padding_.data();
    const float** pixels = table_.data() + tap * table_width_ + g.pads_begin[1];
#pragma omp simd
    for (int64_t i = 0; i < inside; ++i) pixels[i] = first + i * (is_inside ? channels : 0);
  }
  kernel_({table_.data(), table_width_, g.kernel[0], g.kernel[1], g.strides[1], g.dilations[1], channels, weights_, out,
           g.output[1], epilogue});
}

void Stencil::slide(const Tensor& x, const Tensor& y, const simd::Epilogue& epilogue) const {
  const int64_t row_size = g_.output[1] * x.size(1);
  const auto source = [data = floats(x), size = g_.input[1] * x.size(1)](int64_t row) { return data + row * size; };
  parallel_ranges(x.size(0) * g_.output[0], 2 * row_size, [&, out = y.data_ptr<float>()](int64_t begin, int64_t end) {
    Stencil own = *this;
    for (int64_t row = begin; row < end; ++row)
      own.write_row(row, source, out + row * row_size, epilogue.at(row * row_size, 0));
  });
}

void Stencil::slide_over_bytes(const Tensor& x, int32_t zero_point,
                               c10::function_ref<void(int64_t, const float*)> finish) const {
  struct Worker {
    Stencil stencil;
    RowRing rows;
    Scratch results;
  };
  const int64_t input_size = g_.input[1] * x.size(1);
  const int64_t output_size = g_.output[1] * x.size(1);
  const auto* bytes = x.const_data_ptr<uint8_t>();
  PerThread<Worker> workers;
  parallel_ranges(x.size(0) * g_.output[0], 2 * (input_size + output_size), [&](int64_t begin, int64_t end) {
    Worker& own = workers.get([&] { return Worker{*this, RowRing(g_, x.size(1)), Scratch(output_size)}; });
    const auto source = [&](int64_t row) {
      return own.rows.get(
          row, [&](float* out) { simd::bytes().widen(out, bytes + row * input_size, input_size, zero_point); });
    };
    for (int64_t row = begin; row < end; ++row) {
      own.stencil.write_row(row, source, own.results.data(), {});
      finish(row, own.results.data());
    }
  });
}

}  // namespace rushlight::kernels
