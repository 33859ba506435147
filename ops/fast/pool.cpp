// Pools on channels-last images.
#include <algorithm>
#include <cmath>

#include "ops/fast/image.h"

namespace rushlight::ops::fast {
namespace {

bool is_image(const Tensor& x) {
  return x.scalar_type() == at::kFloat && (x.dim() == 3 || x.dim() == 4) && x.numel() > 0 && is_channels_last(x);
}

Kernel max_pool(const Node& node, const Target& target) {
  return or_original(node, target, [window = Window(node)](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (!is_image(x)) return false;
    const Geometry g = window.over(x.sizes());
    if (element_count(g.output) == 0) return false;
    const Tensor y = allocate_channels_last(image_shape(x.size(0), x.size(1), g.output));
    Stencil(as_planar(g), x.size(1), -HUGE_VALF, simd::images().max_pool).slide(x, y);
    call.set(0, y);
    return true;
  });
}

// A depthwise convolution with equal weights, if all windows count the same number of pixels.
Kernel average_pool(const Node& node, const Target& target) {
  return or_original(node, target, [window = Window(node), counts_pads = node.flag("count_include_pad")](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (!is_image(x)) return false;
    const Geometry g = window.over(x.sizes());
    const Ints reach = g.exact_pads();
    for (size_t i = 0; i < g.axes(); ++i) {
      const int64_t overhang = reach[g.axes() + i];
      if (g.output[i] == 0 || (counts_pads ? overhang > g.pads_end[i] : overhang > 0 || reach[i] > 0)) return false;
    }
    const int64_t taps = element_count(g.kernel);
    const Floats weights(static_cast<size_t>(element_count({taps, x.size(1)})), 1 / static_cast<float>(taps));
    const Tensor y = allocate_channels_last(image_shape(x.size(0), x.size(1), g.output));
    Stencil(as_planar(g), x.size(1), 0, simd::images().depthwise, weights.data()).slide(x, y);
    call.set(0, y);
    return true;
  });
}

// Sums `count` pixels. Halving long runs keeps the rounding small.
void sum_pixels(float* sums, const float* pixels, int64_t count, int64_t stride, int64_t channels) {
  static const simd::SpanOp kAdd = simd::rows().span_op("Add");
  constexpr int64_t kLongRun = 256;
  if (count > kLongRun) {
    Floats rest(static_cast<size_t>(channels));
    sum_pixels(sums, pixels, count / 2, stride, channels);
    sum_pixels(rest.data(), pixels + count / 2 * stride, count - count / 2, stride, channels);
    kAdd(sums, sums, rest.data(), nullptr, channels);
    return;
  }
  std::copy_n(pixels, channels, sums);
  for (int64_t i = 1; i < count; ++i) kAdd(sums, sums, pixels + i * stride, nullptr, channels);
}

bool global_average_pool(Call& call) {
  const Tensor& x = call.input(0).tensor();
  if (!is_image(x)) return false;
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / x.size(0) / channels;
  // The threads divide the pixels as the layer before did, so that each reads what is in its own cache.
  const int64_t parts = x.size(0) == 1 ? std::min<int64_t>(at::get_num_threads(), pixels) : 1;
  const Tensor sums = allocate({x.size(0) * parts, channels});
  parallel_ranges(sums.size(0), pixels / parts * channels, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * pixels / parts;
      sum_pixels(sums.data_ptr<float>() + i * channels, floats(x) + first * channels, (i + 1) * pixels / parts - first,
                 channels, channels);
    }
  });
  const Tensor y = allocate(image_shape(x.size(0), channels, Ints(x.sizes().size() - 2, 1)));
  auto* means = y.data_ptr<float>();
  for (int64_t image = 0; image < x.size(0); ++image)
    sum_pixels(means + image * channels, floats(sums) + image * parts * channels, parts, channels, channels);
  std::for_each(means, means + y.numel(), [&](float& sum) { sum /= static_cast<float>(pixels); });
  call.set(0, y);
  return true;
}

// Most exporters spell a global pool as a mean over the two axes of an image.
std::optional<Patch> lower_spatial_mean(const Node& node, const GraphView& graph) {
  const Tensor* given = node.has_input(1) ? graph.constant_tensor(node.inputs[1]) : nullptr;
  Ints axes = given && given->scalar_type() == at::kLong ? to_ints(*given) : node.attr<Ints>("axes", {});
  std::ranges::sort(axes);
  if ((axes != Ints{2, 3} && axes != Ints{-2, -1}) || (node.has_input(1) && !given) ||
      graph.element_type(node.inputs[0]) != ElementType::kFloat)
    return std::nullopt;
  Node fused = fused_node("SpatialMean", node, {node.inputs[0]}, node.attributes);
  attach_original(fused, {node}, graph);
  return Patch::replace_with(std::move(fused));
}

Kernel spatial_mean(const Node& node, const Target& target) {
  return or_original(node, target, [keeps_axes = node.flag("keepdims")](Call& call) {
    if (call.input(0).tensor().dim() != 4 || !global_average_pool(call)) return false;
    if (!keeps_axes) call.set(0, call.output(0).tensor().flatten(1));
    return true;
  });
}

}  // namespace

void add_pools(Registry& ops) {
  add_fused(ops, "AveragePool", average_pool);
  add_fused(ops, "MaxPool", max_pool);
  add_fused(ops, "SpatialMean", spatial_mean);
  add_fused(ops, "GlobalAveragePool",
            [](const Node& node, const Target& target) { return or_original(node, target, global_average_pool); });
  add_cpu_rule(ops, wrap_in("MaxPool", {"MaxPool"}, [](const Node& node) { return !node.has_output(1); }));
  for (const char* name : {"AveragePool", "GlobalAveragePool"}) add_cpu_rule(ops, wrap_in(name, {name}));
  add_cpu_rule(ops, {"lower_spatial_mean", Stage::kFuse, {"ReduceMean"}, lower_spatial_mean});
}

}  // namespace rushlight::ops::fast
