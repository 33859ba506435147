#include "ops/conv.h"

#include "ops/families.h"
#include "ops/linear_algebra.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

constexpr size_t kAtenAxes = 3;

// at::convolution would take cuDNN's TF32 from a process-wide setting that is on by default.
Tensor convolve(const Tensor& x, const Tensor& weights, const OptionalTensor& bias, at::IntArrayRef strides,
                at::IntArrayRef pads, at::IntArrayRef dilations, bool transposed, int64_t groups) {
  const at::Context& settings = at::globalContext();
  return at_full_precision({x, weights, bias.value_or(Tensor{})}, [&](const Tensors& all) {
    return at::_convolution(all[0], all[1], all[2], strides, pads, dilations, transposed, Ints(strides.size()), groups,
                            settings.benchmarkCuDNN(), settings.deterministicCuDNN(), settings.userEnabledCuDNN(),
                            /*allow_tf32=*/!at::NoTF32Guard::should_disable_tf32());
  });
}

// Without padding. Axes beyond ATen's three are folded into the batch, one tap at a time.
Tensor slide(const Tensor& x, const Tensor& weights, at::IntArrayRef strides, at::IntArrayRef dilations, int64_t groups,
             bool transposed) {
  const Ints none(strides.size());
  if (strides.size() <= kAtenAxes) return convolve(x, weights, {}, strides, none, dilations, transposed, groups);
  const int64_t reach = (weights.size(2) - 1) * dilations[0];
  const int64_t steps = transposed ? x.size(2) : (x.size(2) - reach - 1) / strides[0] + 1;
  Tensor total;
  for (int64_t tap = 0; tap < weights.size(2); ++tap) {
    const Tensor positions = at::arange(steps, x.options().dtype(at::kLong)) * strides[0] + tap * dilations[0];
    const Tensor folded = (transposed ? x : x.index_select(2, positions)).transpose(1, 2).flatten(0, 1);
    const Tensor part = slide(folded, weights.select(2, tap), strides.slice(1), dilations.slice(1), groups, transposed)
                            .unflatten(0, {x.size(0), steps})
                            .transpose(1, 2);
    if (!total.defined()) {
      Ints shape = part.sizes().vec();
      if (transposed) shape[2] = (steps - 1) * strides[0] + reach + 1;
      total = at::zeros(shape, x.options());
    }
    total = transposed ? total.index_add(2, positions, part) : total + part;
  }
  return total;
}

Tensor with_bias(const Tensor& y, const OptionalTensor& bias) {
  if (!bias) return y;
  require(bias->numel() == y.size(1), "the bias must have {} elements", y.size(1));
  return y + along_axis(*bias, 1, y.dim());
}

Kernel conv(const Node& node) { return Convolution(node); }

Kernel conv_transpose(const Node& node) {
  return [convolution = Convolution(node)](const Tensor& x, const Tensor& weights, const OptionalTensor& bias) {
    return convolution.transposed(x, weights, bias);
  };
}

Kernel col2im(const Node& node) {
  return [window = Window(node)](const Value& input, const Ints& image, const Ints& block) {
    const Carrier carrier(Carry::kBits | Carry::kHalfAsFloat, {&input, 1});
    const Tensor columns = carrier.encode(input);
    const int64_t pixels = element_count(image);
    const int64_t taps = element_count(block);
    const Geometry g = window.over(image_shape(1, 1, image), block);
    require(columns.dim() == 3 && columns.size(1) % taps == 0 && columns.size(2) == element_count(g.output),
            "the input must have the shape [N, C * {}, {}]", taps, element_count(g.output));
    // [taps, windows]: where each column element lands. What falls in the padding lands in one extra place.
    Tensor target = at::zeros({1, 1}, at::kLong);
    Tensor inside = at::ones({1, 1}, at::kBool);
    for (size_t i = 0; i < g.axes(); ++i) {
      const Tensor position = g.taps(i).t().unsqueeze(1).unsqueeze(0);
      const auto spread = [](const Tensor& table) { return table.unsqueeze(1).unsqueeze(3); };
      target = flatten_at(spread(target) * image[i] + position, 2);
      inside = flatten_at(spread(inside) & (position >= 0) & (position < image[i]), 2);
    }
    require(!input.is_strings() || (target.masked_select(inside).bincount() <= 1).all().item<bool>(),
            "blocks of strings cannot overlap");
    const int64_t channels = columns.size(1) / taps;
    const Tensor sums = at::zeros({columns.size(0), channels, pixels + 1}, columns.options())
                            .index_add(2, upload(at::where(inside, target, pixels).flatten(), columns.device()),
                                       columns.reshape({columns.size(0), channels, target.numel()}));
    return carrier.decode(sums.narrow(2, 0, pixels).reshape(image_shape(columns.size(0), channels, image)));
  };
}

}  // namespace

Convolution::Convolution(const Node& node) : window(node), groups(node.attr<int64_t>("group", 1)) {
  require(groups > 0 && groups < INT32_MAX, "group {} is out of range", groups);
}

Geometry Convolution::geometry(at::IntArrayRef input, at::IntArrayRef weights) const {
  require(input.size() >= 3 && weights.size() == input.size(), "the input and the weights need one rank, of 3 or more");
  require(input[1] == weights[1] * groups, "the input has {} channels, but the weights take {}", input[1],
          weights[1] * groups);
  require(weights[0] % groups == 0, "{} output channels do not divide into {} groups", weights[0], groups);
  return window.over(input, weights.slice(2));
}

Geometry Convolution::transposed_geometry(at::IntArrayRef input, at::IntArrayRef weights) const {
  require(input.size() >= 3 && weights.size() == input.size(), "the input and the weights need one rank, of 3 or more");
  require(input[1] == weights[0], "the input has {} channels, but the weights take {}", input[1], weights[0]);
  require(weights[0] % groups == 0, "{} input channels do not divide into {} groups", weights[0], groups);
  return window.transposed_over(input, weights.slice(2));
}

Tensor Convolution::operator()(const Tensor& x, const Tensor& weights, const OptionalTensor& bias) const {
  const Geometry g = geometry(x.sizes(), weights.sizes());
  const Ints shape = image_shape(x.size(0), weights.size(0), g.output);
  if (element_count(shape) == 0 || x.numel() == 0) return with_bias(at::zeros(shape, x.options()), bias);
  if (g.pads_begin == g.pads_end && g.axes() <= kAtenAxes) {
    return convolve(x, weights, bias, g.strides, g.pads_begin, g.dilations, false, groups);
  }
  Ints pads = g.pads_begin;
  pads.insert(pads.end(), g.pads_end.begin(), g.pads_end.end());
  return with_bias(slide(pad_constant(x, pads), weights, g.strides, g.dilations, groups, false), bias);
}

Tensor Convolution::transposed(const Tensor& x, const Tensor& weights, const OptionalTensor& bias) const {
  const Geometry g = transposed_geometry(x.sizes(), weights.sizes());
  const Ints shape = image_shape(x.size(0), weights.size(1) * groups, g.output);
  if (element_count(shape) == 0 || x.numel() == 0) return with_bias(at::zeros(shape, x.options()), bias);
  const Tensor full = slide(x, weights, g.strides, g.dilations, groups, true);
  Ints grow(2 * g.axes());
  for (size_t i = 0; i < g.axes(); ++i) {
    grow[g.axes() + i] = std::max<int64_t>(g.pads_begin[i] + g.output[i] - full.sizes()[i + 2], 0);
  }
  Tensor y = pad_constant(full, grow);
  for (size_t i = 0; i < g.axes(); ++i) y = y.narrow(static_cast<int64_t>(i) + 2, g.pads_begin[i], g.output[i]);
  return with_bias(y, bias);
}

void add_conv_ops(Registry& ops) {
  ops.add("Col2Im", 18, col2im);
  ops.add("Conv", 1, conv).carry(Carry::kHalfAsFloat);
  ops.add("ConvTranspose", 1, conv_transpose).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
