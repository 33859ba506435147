#include "ops/fast/conv.h"

#include "ops/fast/window_rows.h"

namespace rushlight::ops::fast {
namespace {

std::optional<Patch> lower_conv(const Node& node, const GraphView& graph) {
  const Tensor* weights = float_constant(graph, node.inputs[1]);
  const Tensor* bias = node.has_input(2) ? float_constant(graph, node.inputs[2]) : nullptr;
  if (!weights || weights->dim() < 3 || weights->dim() > 5 || weights->numel() == 0 || (node.has_input(2) && !bias))
    return std::nullopt;
  Node conv = fused_node(node.op_type, node, channel_parts(graph, node.inputs[0]), node.attributes);
  conv.attributes["weights"] = tensor_attribute(*weights);
  if (bias) {
    if (bias->numel() != (node.is("Conv") ? weights->size(0) : weights->size(1) * Convolution(node).groups))
      return std::nullopt;
    conv.attributes["bias"] = tensor_attribute(bias->flatten());
  }
  return Patch::replace_with(std::move(conv));
}

bool has_disjoint_windows(const Geometry& g) {
  const auto fills = [&](size_t axis) {
    return g.output[axis] == g.input[axis] * g.kernel[axis] && g.extent(axis) == g.kernel[axis];
  };
  return g.kernel == g.strides && g.pads_begin == Ints{0, 0} && fills(0) && fills(1);
}

Kernel conv(const Node& node) {
  return [conv = Conv(node)](Call& call) {
    call.set(0, conv(Sources(call, conv.epilogue().has_residual(), conv.rank()), call));
  };
}

}  // namespace

Conv::Kind Conv::kind_of(const Node& node) {
  const Tensor weights = tensor_attr(node, "weights");
  const int64_t groups = Convolution(node).groups;
  if (node.op_type != "Conv" || weights.dim() > 4) return Kind::kOther;
  if (groups == 1) return Kind::kDense;
  return groups == weights.size(0) && weights.size(1) == 1 ? Kind::kDepthwise : Kind::kOther;
}

Conv::Conv(const Node& node)
    : convolution_(node),
      transposed_(node.op_type == "ConvTranspose"),
      kind_(kind_of(node)),
      weights_(tensor_attr(node, "weights")),
      shape_(weights_.sizes().vec()),
      epilogue_(node) {
  if (kind_ != Kind::kDense) return;
  matrix_.emplace(weights_.flatten(1).t(), element_count(weights_.sizes().slice(2)));
  weights_.reset();
}

Tensor Conv::operator()(const Sources& sources, const Call& call) const {
  const Geometry g = geometry(sources.shape);
  const Tensor y = allocate_channels_last(image_shape(sources.shape[0], outputs(), g.output));
  return epilogue_.apply(call, y, [&](const simd::Epilogue& steps) { compute(sources, y, g, steps); });
}

Geometry Conv::geometry(at::IntArrayRef input) const {
  return transposed_ ? convolution_.transposed_geometry(input, shape_) : convolution_.geometry(input, shape_);
}

Stencil Conv::stencil(const Geometry& planar) const {
  const Tensor& taps = depthwise_.get([&] { return weights_.flatten(1).t().contiguous(); });
  return {planar, outputs(), 0, simd::images().depthwise, floats(taps)};
}

void Conv::compute(const Sources& sources, const Tensor& y, const Geometry& geometry,
                   const simd::Epilogue& steps) const {
  const Geometry g = as_planar(geometry);
  if (element_count(g.input) == 0) {
    finish_rows(y.zero_(), y.size(1), steps);
  } else if (kind_ == Kind::kDense) {
    if (Winograd::pays(g, y.size(0), shape_[1], outputs()) && winograd_(sources.images, panels(), y, g, steps)) return;
    multiply(WindowRows(sources.images, shape_[1], g).rows(0, y.numel() / outputs()), panels(),
             {y.data_ptr<float>(), outputs(), steps});
  } else if (kind_ == Kind::kDepthwise) {
    stencil(g).slide(sources.joined(), y, steps);
  } else if (g.axes() == 2 && transposed_ && convolution_.groups == 1 && has_disjoint_windows(g)) {
    by_scattered_products(sources.joined(), y, g, steps);
  } else {
    by_library(sources.joined(), y, geometry);
    finish_rows(y, y.size(1), steps);
  }
}

// A row of input pixels times one row of the kernel is one whole row of the output.
void Conv::by_scattered_products(const Tensor& x, const Tensor& y, const Geometry& g, simd::Epilogue steps) const {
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

void Conv::by_library(const Tensor& x, const Tensor& y, [[maybe_unused]] const Geometry& g) const {
#if RUSHLIGHT_WITH_ONEDNN
  if (library_.get([&] { return onednn::Convolution(weights_, convolution_.groups, transposed_); })(x, y, g)) return;
#endif
  y.copy_(transposed_ ? convolution_.transposed(x, weights_, {}) : convolution_(x, weights_, {}));
}

void add_conv(Registry& ops) {
  for (const char* name : {"Conv", "ConvTranspose"}) add_fused(ops, name, conv);
  add_cpu_rule(ops, {"lower_conv", Stage::kLower, {"Conv", "ConvTranspose"}, lower_conv});
}

}  // namespace rushlight::ops::fast
