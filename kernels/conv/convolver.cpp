#include "kernels/conv/convolver.h"

namespace rushlight::kernels {
namespace {

bool has_disjoint_windows(const Geometry& g) {
  const auto fills = [&](size_t axis) {
    return g.output[axis] == g.input[axis] * g.kernel[axis] && g.extent(axis) == g.kernel[axis];
  };
  return g.kernel == g.strides && g.pads_begin == Ints{0, 0} && fills(0) && fills(1);
}

}  // namespace

Convolver::Convolver(Tensor weights, int64_t groups, bool is_transposed)
    : groups_(groups),
      is_transposed_(is_transposed),
      weights_(std::move(weights)),
      shape_(weights_.sizes().vec()),
      kind_(kind_of(shape_, groups, is_transposed)) {
  if (kind_ != Kind::kDense) return;
  matrix_.emplace(weights_.flatten(1).t(), element_count(weights_.sizes().slice(2)));
  weights_.reset();
}

Stencil Convolver::stencil(const Geometry& planar) const {
  const Tensor& taps = depthwise_.get([&] { return weights_.flatten(1).t().contiguous(); });
  return {planar, outputs(), 0, simd::images().depthwise, floats(taps)};
}

Convolver::Prepared Convolver::prepare(at::IntArrayRef input_shape, Geometry geometry) const {
  Prepared prepared{.planar = as_planar(geometry),
                    .output_shape = image_shape(input_shape[0], outputs(), geometry.output)};
  prepared.geometry = std::move(geometry);
  if (kind_ == Kind::kDense && element_count(prepared.output_shape) > 0 && element_count(input_shape) > 0) {
    prepared.tries_winograd = Winograd::pays(prepared.planar, input_shape[0], shape_[1], outputs());
    prepared.windows.emplace(input_shape, prepared.planar);
  }
  return prepared;
}

bool Convolver::operator()(const Sources& sources, const Tensor& y, const Prepared& prepared,
                           const simd::Epilogue& steps) const {
  const Geometry& g = prepared.planar;
  if (element_count(g.input) == 0) {
    finish_rows(y.zero_(), y.size(1), steps);
  } else if (prepared.windows) {
    if (prepared.tries_winograd && winograd_(sources.images, panels(), y, g, steps)) return true;
    multiply(WindowRows(sources.images, *prepared.windows).rows(0, y.numel() / outputs()), panels(),
             {y.data_ptr<float>(), outputs(), steps});
  } else if (kind_ == Kind::kDepthwise) {
    stencil(g).slide(sources.joined(), y, steps);
  } else if (g.axes() == 2 && is_transposed_ && groups_ == 1 && has_disjoint_windows(g)) {
    by_scattered_products(sources.joined(), y, g, steps);
  } else {
    if (!by_library(sources.joined(), y, prepared.geometry)) return false;
    finish_rows(y, y.size(1), steps);
  }
  return true;
}

// A row of input pixels times one row of the kernel is one whole row of the output.
void Convolver::by_scattered_products(const Tensor& x, const Tensor& y, const Geometry& g, simd::Epilogue steps) const {
  const int64_t inputs = x.size(1);
  const int64_t width = g.kernel[1] * y.size(1);
  const std::vector<Weights>& matrices = scattered_.get([&] {
    std::vector<Weights> by_row;
    for (const Tensor& row : weights_.reshape({inputs, y.size(1), g.kernel[0], g.kernel[1]}).unbind(2))
      by_row.emplace_back(row.transpose(1, 2).flatten(1));
    return by_row;
  });
  Floats bias;
  for (int64_t i = 0; steps.bias && i < g.kernel[1]; ++i) bias.insert(bias.end(), steps.bias, steps.bias + y.size(1));
  if (steps.bias) steps.bias = bias.data();
  share_work(x.size(0) * g.output[0], g.kernel[0], [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t offset = row * g.input[1] * width;
      multiply(Rows::of(floats(x) + row / g.kernel[0] * g.input[1] * inputs, g.input[1], inputs),
               matrices[static_cast<size_t>(row % g.kernel[0])].panels(),
               {y.data_ptr<float>() + offset, width, steps.at(offset, 0)});
    }
  });
}

bool Convolver::by_library([[maybe_unused]] const Tensor& x, [[maybe_unused]] const Tensor& y,
                           [[maybe_unused]] const Geometry& g) const {
#if RUSHLIGHT_WITH_ONEDNN
  return library_.get([&] { return onednn::Convolution(weights_, groups_, is_transposed_); })(x, y, g);
#else
  return false;
#endif
}

}  // namespace rushlight::kernels
