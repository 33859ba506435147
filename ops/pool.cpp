#include "ops/pool.h"

#include <algorithm>

#include "ops/families.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

Ints spatial_axes(const Tensor& x) {
  require(x.dim() >= 3, "the input must have rank 3 or more");
  return axis_range(2, x.dim());
}

Tensor empty_result(const Tensor& x, const Geometry& g) {
  return at::zeros(image_shape(x.size(0), x.size(1), g.output), x.options());
}
bool is_empty(const Tensor& x, const Geometry& g) { return x.numel() == 0 || element_count(g.output) == 0; }

// Pads with `neutral`, then folds the taps of one axis at a time.
template <class Combine>
Tensor fold_windows(const Tensor& x, const Geometry& g, const at::Scalar& neutral, const Combine& combine) {
  if (is_empty(x, g)) return empty_result(x, g).fill_(neutral);
  Tensor result = pad_constant(x, g.exact_pads(), neutral);
  for (size_t i = 0; i < g.axes(); ++i) {
    const Tensor source = result;
    for (int64_t tap = 0; tap < g.kernel[i]; ++tap) {
      const int64_t first = tap * g.dilations[i];
      const Tensor taps =
          source.slice(static_cast<int64_t>(i) + 2, first, first + (g.output[i] - 1) * g.strides[i] + 1, g.strides[i]);
      result = tap == 0 ? taps : combine(result, taps);
    }
  }
  return result;
}

bool is_dense_2d(const Geometry& g) { return g.axes() == 2 && g.dilations == Ints{1, 1}; }

Tensor window_sums(const Tensor& x, const Geometry& whole) {
  const Geometry g = whole.trimmed();
  if (is_dense_2d(g) && !is_empty(x, g))
    return at::avg_pool2d(pad_constant(x, g.exact_pads()), g.kernel, g.strides, 0, false, true, 1);
  return fold_windows(x, g, 0, [](const Tensor& a, const Tensor& b) { return a + b; });
}

// Where each window's first maximum is, as a flat index into the whole input.
Tensor max_indices(const Tensor& x, const Geometry& g, bool column_major) {
  if (is_empty(x, g)) return empty_result(x, g).to(at::kLong);
  Tensor index = at::arange(x.numel(), x.options().dtype(at::kLong));
  if (column_major) {
    Ints order = axis_range(0, x.dim());
    std::reverse(order.begin() + 2, order.end());
    index = index.view(x.permute(order).sizes()).permute(order);
  } else {
    index = index.view(x.sizes());
  }
  Tensor best = x;
  for (size_t i = g.axes(); i-- > 0;) {
    // A tap in the padding stands for the window's first real one, and so never wins.
    const auto axis = static_cast<int64_t>(i) + 2;
    const Tensor taps = g.taps(i);
    const Tensor inside = (taps >= 0) & (taps < g.input[i]);
    const Tensor first = taps.gather(1, inside.to(at::kByte).argmax(1, true)).clamp(0, g.input[i] - 1);
    const Tensor sources = upload(at::where(inside, taps, first).flatten(), x.device());
    const auto windows = [&](const Tensor& t) { return t.index_select(axis, sources).unflatten(axis, taps.sizes()); };
    const auto [values, winners] = windows(best).max(axis + 1, true);
    best = values.squeeze(axis + 1);
    index = windows(index).gather(axis + 1, winners).squeeze(axis + 1);
  }
  return index;
}

Kernel max_pool_kernel(const Node& node) {
  return [window = Window(node), column_major = node.flag("storage_order"),
          wants_indices = node.has_output(1)](const Tensor& x) {
    const Geometry g = window.over(x.sizes()).trimmed();
    return std::tuple(max_pool(x, g), wants_indices ? max_indices(x, g, column_major) : Tensor{});
  };
}

Kernel average_pool_kernel(const Node& node) {
  return [window = Window(node), count_pads = node.flag("count_include_pad")](const Tensor& x) {
    return average_pool(x, window.over(x.sizes()), count_pads);
  };
}

double norm_order(const Node& node) {
  const double p = node.opset == 1 ? node.attr<float>("p") : static_cast<double>(node.attr<int64_t>("p"));
  require(p > 0, "p must be positive");
  return p;
}

Kernel lp_pool(const Node& node) {
  return [window = Window(node), p = norm_order(node)](const Tensor& x) {
    return window_sums(x.abs().pow(p), window.over(x.sizes())).pow(1 / p);
  };
}

Kernel global_lp_pool(const Node& node) {
  return [p = norm_order(node)](const Tensor& x) { return x.abs().pow(p).sum(spatial_axes(x), true).pow(1 / p); };
}

Kernel max_unpool(const Node& node) {
  return [window = Window(node)](const Tensor& x, const Tensor& indices, const std::optional<Ints>& wanted) {
    require(indices.sizes() == x.sizes(), "the indices must have the shape of the input");
    const Ints natural = image_shape(x.size(0), x.size(1), window.transposed_over(x.sizes()).output);
    require(!wanted || wanted->size() == natural.size(), "output_shape must have {} elements", natural.size());
    if (wanted) element_count(*wanted);
    // The standard's test counts indices in the natural shape, and pads that to output_shape. An index
    // beyond the natural shape can only have been counted in output_shape.
    const bool counts_in_wanted = wanted && x.numel() > 0 && indices.max().item<int64_t>() >= element_count(natural);
    const Ints& counted = counts_in_wanted ? *wanted : natural;
    const int64_t size = element_count(counted);
    const Tensor y =
        at::zeros({size}, x.options()).scatter(0, wrap_indices(indices.flatten(), size), x.flatten()).view(counted);
    Ints grow(2 * counted.size());
    for (size_t i = 0; wanted && i < counted.size(); ++i) grow[counted.size() + i] = (*wanted)[i] - counted[i];
    return pad_constant(y, grow);
  };
}

}  // namespace

Tensor max_pool(const Tensor& x, const Geometry& g) {
  if (x.is_floating_point() && is_dense_2d(g) && !is_empty(x, g)) {
    return at::max_pool2d(pad_constant(x, g.exact_pads(), -kInfinity), g.kernel, g.strides);
  }
  const at::Scalar lowest = x.is_floating_point() ? at::Scalar(-kInfinity) : at::Scalar(x.is_signed() ? INT8_MIN : 0);
  return fold_windows(x, g, lowest, at::maximum);
}

Ints pooled_counts(const Geometry& g, size_t axis, bool count_pads) {
  // What a last window overhangs under ceil_mode is not padding, and is never counted.
  const int64_t begin = count_pads ? -g.pads_begin[axis] : 0;
  const int64_t end = g.input[axis] + (count_pads ? g.pads_end[axis] : 0);
  Ints counts(static_cast<size_t>(element_count({g.output[axis]})));
  for (int64_t start = -g.pads_begin[axis]; int64_t& count : counts) {
    const auto taps_before = [&](int64_t position) {
      return std::clamp<int64_t>(ceil_div(position - start, g.dilations[axis]), 0, g.kernel[axis]);
    };
    count = taps_before(end) - taps_before(begin);
    start += g.strides[axis];
  }
  return counts;
}

// The sums are doubles, so that the average of equal pixels is that pixel.
Tensor average_pool(const Tensor& x, const Geometry& g, bool count_pads) {
  Tensor counts = at::ones({}, at::kDouble);
  for (size_t i = 0; i < g.axes(); ++i) counts = counts.unsqueeze(-1) * int_tensor(pooled_counts(g, i, count_pads));
  return (window_sums(x.to(at::kDouble), g) / upload(counts, x.device())).to(x.scalar_type());
}

Tensor global_average_pool(const Tensor& x) { return mean_over(x, spatial_axes(x)); }

void add_pool_ops(Registry& ops) {
  ops.add("AveragePool", 1, average_pool_kernel).carry(Carry::kHalfAsFloat);
  ops.add("GlobalAveragePool", 1, global_average_pool).carry(Carry::kHalfAsFloat);
  ops.add("GlobalLpPool", 1, global_lp_pool).carry(Carry::kHalfAsFloat);
  ops.add("GlobalMaxPool", 1, [](const Tensor& x) { return x.amax(spatial_axes(x), true); });
  ops.add("LpPool", 1, lp_pool).carry(Carry::kHalfAsFloat);
  ops.add("MaxPool", 1, max_pool_kernel);
  ops.add("MaxUnpool", 9, max_unpool);
}

}  // namespace rushlight::ops
