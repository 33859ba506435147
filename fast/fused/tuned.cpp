// Faster kernels for single standard operators. They need no rule: the plain kernel runs if one declines.
#include <algorithm>
#include <cmath>

#include "fast/fused/operators.h"
#include "kernels/conv/pool.h"
#include "kernels/layout.h"
#include "kernels/normalization.h"
#include "kernels/product/batched.h"
#include "kernels/product/quantized.h"
#include "ops/pool.h"
#include "ops/quantization.h"

namespace rushlight::fast {
namespace {

Attempt matmul(const Node& /*node*/) {
  return [](Call& call) {
    return is_float(call.input(1)) &&
           set_if_defined(call, batched_product(call.input(0).tensor(), call.input(1).tensor()));
  };
}

// For a softmax, which goes over each row of the last axis four times, if `axis` names that.
Attempt over_rows(const Node& node, void (*function)(float* out, const float* row, int64_t count)) {
  return [function, axis = node.attr<int64_t>("axis")](Call& call) {
    const Tensor& x = call.input(0).tensor();
    return has_rows_along(x, axis) && set_if_defined(call, map_rows(x, 4, function));
  };
}

Attempt softmax(const Node& node) {
  return over_rows(node, [](float* out, const float* row, int64_t count) {
    simd::rows().softmax(out, row, count, 1, nullptr, false);
  });
}

Attempt log_softmax(const Node& node) { return over_rows(node, simd::rows().log_softmax); }

Attempt concat(const Node& node) {
  return [given_axis = node.attr<int64_t>("axis", 1)](Call& call) {
    Tensors parts;
    for (size_t i = 0; i < call.input_count(); ++i) {
      if (!call.input(i).is_tensor()) return false;
      parts.push_back(call.input(i).tensor());
    }
    // An empty part may have any shape, and so cannot say what the result's is.
    if (parts[0].numel() == 0) return false;
    const auto axis = static_cast<size_t>(normalize_axis(given_axis, parts[0].dim()));
    return set_if_defined(call, join_parts(std::move(parts), axis));
  };
}

Attempt transpose(const Node& node) {
  const bool is_channel_shuffle = node.attr<Ints>("perm", {}) == Ints{0, 2, 1, 3, 4};
  if (!is_channel_shuffle) return nullptr;
  return [](Call& call) { return set_if_defined(call, shuffle_channels(call.input(0).tensor())); };
}

bool is_image(const Tensor& x) { return (x.dim() == 3 || x.dim() == 4) && x.numel() > 0 && is_channels_last(x); }

Attempt max_pool(const Node& node) {
  if (node.has_output(1)) return nullptr;
  return [window = Window(node)](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (!is_image(x)) return false;
    const Geometry g = window.over(x.sizes()).trimmed();
    return element_count(g.output) > 0 && set_if_defined(call, window_maxima(x, g));
  };
}

// If all windows count the same number of pixels.
Attempt average_pool(const Node& node) {
  return [window = Window(node), counts_pads = node.flag("count_include_pad")](Call& call) {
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
  };
}

Attempt global_average_pool(const Node& /*node*/) {
  return [](Call& call) {
    const Tensor& x = call.input(0).tensor();
    return is_image(x) && set_if_defined(call, global_average(x));
  };
}

// Most exporters spell a global pool as a mean over the two axes of an image.
Attempt reduce_mean(const Node& node) {
  return [keeps_axes = node.flag("keepdims"), fixed_axes = node.attr<Ints>("axes", {})](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (x.dim() != 4 || !is_image(x)) return false;
    Ints axes = normalize_axes(call.input(1).is_none() ? fixed_axes : to_ints(call.input(1).tensor()), x.dim());
    std::ranges::sort(axes);
    return axes == Ints{2, 3} && set_if_defined(call, keeps_axes ? global_average(x) : global_average(x).flatten(1));
  };
}

Attempt instance_normalization(const Node& node) {
  return [epsilon = node.attr<float>("epsilon")](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (x.dim() < 3 || x.numel() == 0 || !is_vector(call.input(1), x.size(1)) || !is_vector(call.input(2), x.size(1)))
      return false;
    const float* scale = floats(call.input(1).tensor());
    const float* bias = floats(call.input(2).tensor());
    call.set(0, !x.is_contiguous() && is_channels_last(x) ? normalize_channels_last(x, true, epsilon, scale, bias)
                                                          : normalize_planes(dense(x), epsilon, scale, bias));
    return true;
  };
}

// From float to float16, or the reverse.
template <ElementType kTo>
Attempt cast(const Node& node) {
  if (node.opset < 6 || node.attr<int64_t>("to") != static_cast<int64_t>(kTo)) return nullptr;
  return [](Call& call) { return set_if_defined(call, other_width(call.input(0).tensor())); };
}

Attempt dynamic_quantize_linear(const Node& /*node*/) {
  return [](Call& call) {
    const Tensor x = without_gaps(call.input(0).tensor());
    const auto range = range_with_zero(x);
    if (!range) return false;
    const auto [scale, zero_point] = dynamic_parameters(range->first, range->second);
    call.set(0, quantize_to_bytes(x, scale, zero_point));
    call.set(1, at::scalar_tensor(scale, at::kFloat));
    call.set(2, at::scalar_tensor(zero_point, at::kByte));
    return true;
  };
}

}  // namespace

void add_tuned_kernels(Registry& ops) {
  const auto tune = [&](const std::string& name, Attempt (*build)(const Node&),
                        ElementType type = ElementType::kFloat) {
    ops.tune(name, {type, [build](const Node& node, const Target& target) {
                      return has_fused_kernels(target) ? build(node) : nullptr;
                    }});
  };
  tune("AveragePool", average_pool);
  tune("Cast", cast<ElementType::kFloat16>);
  tune("Cast", cast<ElementType::kFloat>, ElementType::kFloat16);
  tune("Concat", concat);
  tune("Concat", concat, ElementType::kUInt8);
  tune("DynamicQuantizeLinear", dynamic_quantize_linear);
  tune("GlobalAveragePool", global_average_pool);
  tune("InstanceNormalization", instance_normalization);
  tune("LogSoftmax", log_softmax);
  tune("MatMul", matmul);
  tune("MaxPool", max_pool);
  tune("MaxPool", max_pool, ElementType::kUInt8);
  tune("ReduceMean", reduce_mean);
  tune("Softmax", softmax);
  tune("Transpose", transpose);
}

}  // namespace rushlight::fast
