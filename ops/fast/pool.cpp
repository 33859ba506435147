// Pools on channels-last images.
#include <algorithm>
#include <cmath>

#include "ops/fast/image.h"
#include "ops/pool.h"

namespace rushlight::ops::fast {
namespace {

bool is_image(const Tensor& x) {
  return x.scalar_type() == at::kFloat && (x.dim() == 3 || x.dim() == 4) && x.numel() > 0 && is_channels_last(x);
}

Kernel max_pool(const Node& node, const Target& target) {
  return or_original(node, target, [window = Window(node)](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (!is_image(x)) return false;
    const Geometry g = window.over(x.sizes()).trimmed();
    if (element_count(g.output) == 0) return false;
    const Tensor y = allocate_channels_last(image_shape(x.size(0), x.size(1), g.output));
    Stencil(as_planar(g), x.size(1), -HUGE_VALF, simd::images().max_pool).slide(x, y);
    call.set(0, y);
    return true;
  });
}

// If all windows count the same number of pixels.
Kernel average_pool(const Node& node, const Target& target) {
  return or_original(node, target, [window = Window(node), counts_pads = node.flag("count_include_pad")](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (!is_image(x)) return false;
    const Geometry g = window.over(x.sizes());
    double taps = 1;
    for (size_t i = 0; i < g.axes(); ++i) {
      const Ints counts = pooled_counts(g, i, counts_pads);
      if (counts.empty() || std::ranges::min(counts) != std::ranges::max(counts)) return false;
      taps *= static_cast<double>(counts[0]);
    }
    const auto divisor = static_cast<float>(taps);
    if (divisor != taps) return false;
    const Tensor y = allocate_channels_last(image_shape(x.size(0), x.size(1), g.output));
    Stencil(as_planar(g.trimmed()), x.size(1), 0, simd::images().average_pool, &divisor).slide(x, y);
    call.set(0, y);
    return true;
  });
}

bool global_average_pool(Call& call) {
  const Tensor& x = call.input(0).tensor();
  if (!is_image(x)) return false;
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / x.size(0) / channels;
  // The threads divide the pixels as the layer before did, so that each reads what is in its own cache.
  const int64_t parts = x.size(0) == 1 ? std::min<int64_t>(at::get_num_threads(), pixels) : 1;
  Doubles sums(static_cast<size_t>(x.size(0) * parts * channels));
  parallel_ranges(x.size(0) * parts, pixels / parts * channels, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * pixels / parts;
      simd::rows().add_columns(sums.data() + i * channels, floats(x) + first * channels,
                               (i + 1) * pixels / parts - first, channels, channels);
    }
  });
  const Tensor y = allocate(image_shape(x.size(0), channels, Ints(x.sizes().size() - 2, 1)));
  auto* means = y.data_ptr<float>();
  // There are several parts only if there is one image.
  for (int64_t i = 0, count = y.numel(); i < count; ++i) {
    double sum = 0;
    for (int64_t part = 0; part < parts; ++part) sum += sums[static_cast<size_t>(part * channels + i)];
    means[i] = static_cast<float>(sum / static_cast<double>(pixels));
  }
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
