// rushlight:Conv and rushlight:ConvTranspose: constant weights, channels last.
#include <algorithm>
#include <cstring>

#include "ops/conv.h"
#include "ops/fast/epilogue.h"
#include "ops/fast/onednn/onednn.h"
#include "ops/fast/product.h"
#include "ops/fast/winograd.h"

namespace rushlight::ops::fast {
namespace {

constexpr int64_t kBytes = sizeof(float);

std::optional<Patch> lower_conv(const Node& node, const GraphView& graph) {
  const Tensor* weights = float_constant(graph, node.inputs[1]);
  const Tensor* bias = node.has_input(2) ? float_constant(graph, node.inputs[2]) : nullptr;
  if (!weights || weights->dim() < 3 || weights->dim() > 5 || weights->numel() == 0 || (node.has_input(2) && !bias))
    return std::nullopt;
  Node conv = fused_node(node.op_type, node, {node.inputs[0]}, node.attributes);
  conv.attributes["weights"] = tensor_attribute(*weights);
  if (bias) {
    if (bias->numel() != (node.is("Conv") ? weights->size(0) : weights->size(1) * Convolution(node).groups))
      return std::nullopt;
    conv.attributes["bias"] = tensor_attribute(bias->flatten());
  }
  // The convolution can read the parts of a concatenation where they are.
  const Node* concat = graph.sole_producer(node.inputs[0], "Concat");
  if (concat && concat->attr<int64_t>("axis", 1) == 1) conv.inputs = concat->inputs;
  return Patch::replace_with(std::move(conv));
}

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

class Conv {
 public:
  explicit Conv(const Node& node)
      : convolution_(node),
        transposed_(node.op_type == "ConvTranspose"),
        weights_(tensor_attr(node, "weights")),
        shape_(weights_.sizes().vec()),
        epilogue_(node) {
    // Where a product is the only way, the weights are not needed again once they are packed.
    const bool may_use_winograd =
        weights_.sizes().slice(2) == at::IntArrayRef{3, 3} && node.attr<Ints>("strides", {1, 1}) == Ints{1, 1};
    if (transposed_ || convolution_.groups > 1 || weights_.dim() > 4 || may_use_winograd) return;
    matrix();
    weights_.reset();
  }

  void operator()(Call& call) const {
    Tensors sources;
    Ints shape;
    for (size_t i = 0; i + (epilogue_.has_residual() ? 1 : 0) < call.input_count(); ++i) {
      const Tensor& source = sources.emplace_back(call.input(i).tensor());
      require(source.scalar_type() == at::kFloat && source.dim() == std::ssize(shape_),
              "the input must be float, of rank {}", std::ssize(shape_));
      const int64_t channels = i == 0 ? 0 : std::exchange(shape[1], source.size(1));
      require(i == 0 || source.sizes() == shape, "the concatenated inputs differ in shape");
      shape = source.sizes().vec();
      shape[1] += channels;
    }
    const Geometry g =
        transposed_ ? convolution_.transposed_geometry(shape, shape_) : convolution_.geometry(shape, shape_);
    const int64_t outputs = transposed_ ? shape_[1] * convolution_.groups : shape_[0];
    const Tensor y = allocate_channels_last(image_shape(shape[0], outputs, g.output));
    call.set(0, epilogue_.apply(call, y, [&](const simd::Epilogue& steps) { compute(sources, y, g, steps); }));
  }

 private:
  void compute(Tensors& sources, const Tensor& y, const Geometry& geometry, const simd::Epilogue& steps) const {
    const Geometry g = as_planar(geometry);
    const int64_t groups = convolution_.groups;
    const bool is_planar = g.axes() == 2;
    if (element_count(g.input) == 0) {
      finish_rows(y.zero_(), y.size(1), steps);
    } else if (is_planar && !transposed_ && groups == 1) {
      if (!by_winograd(sources, y, g, steps)) by_product(sources, y, g, steps);
    } else if (is_planar && !transposed_ && groups == shape_[0] && shape_[1] == 1) {
      const Tensor& taps = depthwise_.get([&] { return weights_.flatten(1).t().contiguous(); });
      slide_stencil(joined(sources), y, g, 0, simd::images().depthwise, floats(taps), steps);
    } else if (is_planar && transposed_ && groups == 1 && has_disjoint_windows(g)) {
      by_scattered_products(joined(sources), y, g, steps);
    } else {
      by_library(joined(sources), y, geometry);
      finish_rows(y, y.size(1), steps);
    }
  }

  const Weights& matrix() const {
    return matrix_.get([&] { return Weights(dense(weights_.movedim(1, -1)).flatten(1).t()); });
  }

  static Tensor joined(const Tensors& sources) {
    return to_channels_last(sources.size() == 1 ? sources[0] : at::cat(sources, 1));
  }

  bool by_winograd(Tensors& sources, const Tensor& y, const Geometry& g, const simd::Epilogue& steps) const {
    if (!weights_.defined() || !Winograd::pays(g, y.size(0), shape_[1], shape_[0])) return false;
    for (Tensor& source : sources) source = to_channels_last(source);
    return winograd_.get([&] { return Winograd(weights_); })(sources, y, g, steps);
  }

  // Each output pixel is a row of a product, read in place: a segment for each row of its window.
  void by_product(const Tensors& sources, const Tensor& y, const Geometry& g, const simd::Epilogue& steps) const {
    const int64_t channels = shape_[1];
    const Ints pads = g.exact_pads();
    const bool in_place = sources.size() == 1 && std::ranges::max(pads) <= 0 && is_channels_last(sources[0]);
    const Tensor image = in_place ? sources[0] : gather_padded(sources, channels, g);
    const int64_t height = in_place ? g.input[0] : image.size(1);
    const int64_t pixel = channels * kBytes;
    const int64_t line = (in_place ? g.input[1] : image.size(2)) * pixel;
    Ints segments;
    for (int64_t row = 0; row < g.kernel[0]; ++row) {
      for (int64_t column = 0; column < (g.dilations[1] == 1 ? 1 : g.kernel[1]); ++column) {
        segments.push_back(row * g.dilations[0] * line + column * g.dilations[1] * pixel);
      }
    }
    Rows rows{image.const_data_ptr(), y.numel() / y.size(1), pixel * g.strides[1], nullptr, segments};
    Tensor offsets;
    if (line * g.strides[0] != g.output[1] * rows.stride || height != g.output[0] * g.strides[0]) {
      offsets = allocate({rows.count}, at::kLong);
      auto* next = offsets.data_ptr<int64_t>();
      rows.offsets = next;
      for (int64_t row = 0; row < y.size(0) * g.output[0]; ++row) {
        const int64_t first = (row / g.output[0] * height + row % g.output[0] * g.strides[0]) * line;
        for (int64_t column = 0, count = g.output[1]; column < count; ++column) *next++ = first + column * rows.stride;
      }
    }
    multiply(rows, matrix().panels(), {y.data_ptr<float>(), y.size(1), steps});
  }

  static bool has_disjoint_windows(const Geometry& g) {
    const auto fills = [&](size_t axis) {
      return g.output[axis] == g.input[axis] * g.kernel[axis] && g.extent(axis) == g.kernel[axis];
    };
    return g.kernel == g.strides && g.pads_begin == Ints{0, 0} && fills(0) && fills(1);
  }

  // A row of input pixels times one row of the kernel is one whole row of the output.
  void by_scattered_products(const Tensor& x, const Tensor& y, const Geometry& g, simd::Epilogue steps) const {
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

  void by_library(const Tensor& x, const Tensor& y, [[maybe_unused]] const Geometry& g) const {
#if RUSHLIGHT_WITH_ONEDNN
    if (library_.get([&] { return onednn::Convolution(weights_, convolution_.groups, transposed_); })(x, y, g)) return;
#endif
    y.copy_(transposed_ ? convolution_.transposed(x, weights_, {}) : convolution_(x, weights_, {}));
  }

  Convolution convolution_;
  bool transposed_;
  Tensor weights_;
  Ints shape_;
  Epilogue epilogue_;
  // The size of the input decides which form of the weights is needed.
  Lazy<Weights> matrix_;
  Lazy<Winograd> winograd_;
  Lazy<Tensor> depthwise_;
  Lazy<std::vector<Weights>> scattered_;
  Lazy<onednn::Convolution> library_;
};

}  // namespace

void add_conv(Registry& ops) {
  for (const char* name : {"Conv", "ConvTranspose"})
    add_fused(ops, name, [](const Node& node) -> Kernel { return Conv(node); });
  add_cpu_rule(ops, {"lower_conv", Stage::kLower, {"Conv", "ConvTranspose"}, lower_conv});
}

}  // namespace rushlight::ops::fast
