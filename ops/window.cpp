#include "ops/window.h"

#include <algorithm>

namespace rushlight::ops {
namespace {

// The upper bound keeps the products of these numbers from overflowing.
Ints bounded_attr(const Node& node, std::string_view key, int64_t lowest) {
  const Ints values = node.attr<Ints>(key, {});
  for (const int64_t value : values)
    require(value >= lowest && value < INT32_MAX, "{} in '{}' is out of range", value, key);
  return values;
}

Ints or_filled(const Ints& values, size_t count, int64_t fill, std::string_view key) {
  require(values.empty() || values.size() == count, "'{}' must have {} elements, not {}", key, count, values.size());
  return values.empty() ? Ints(count, fill) : values;
}

}  // namespace

Window::Window(const Node& node)
    : ceil_mode_(node.flag("ceil_mode")),
      is_pool_(node.op_type.ends_with("Pool")),
      kernel_(bounded_attr(node, "kernel_shape", 1)),
      strides_(bounded_attr(node, "strides", 1)),
      dilations_(bounded_attr(node, "dilations", 1)),
      pads_(bounded_attr(node, "pads", 0)),
      output_padding_(bounded_attr(node, "output_padding", 0)),
      output_shape_(bounded_attr(node, "output_shape", 0)) {
  if (!node.attr<std::string>("auto_pad", "").empty()) {
    auto_pad_ = static_cast<AutoPad>(node.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"}));
  }
}

Geometry Window::with_defaults(at::IntArrayRef shape, at::IntArrayRef kernel) const {
  Geometry geometry{.kernel = kernel.empty() ? kernel_ : kernel.vec()};
  const size_t axes = geometry.axes();
  require(axes > 0 && shape.size() == axes + 2, "a window of {} axes needs an input of rank {}", axes, axes + 2);
  require(kernel_.empty() || kernel_ == geometry.kernel, "kernel_shape differs from the shape of the weights");
  require(std::ranges::min(geometry.kernel) > 0, "the kernel is empty");
  geometry.input = shape.slice(2).vec();
  geometry.strides = or_filled(strides_, axes, 1, "strides");
  geometry.dilations = or_filled(dilations_, axes, 1, "dilations");
  const Ints pads = or_filled(auto_pad_ == AutoPad::kNotSet ? pads_ : Ints{}, 2 * axes, 0, "pads");
  geometry.pads_begin.assign(pads.begin(), pads.begin() + static_cast<ptrdiff_t>(axes));
  geometry.pads_end.assign(pads.begin() + static_cast<ptrdiff_t>(axes), pads.end());
  return geometry;
}

void Window::split_padding(Geometry& geometry, size_t axis, int64_t total) const {
  // A negative total makes the output longer than the windows reach, which it is at the end.
  const int64_t shared = std::max<int64_t>(total, 0);
  geometry.pads_begin[axis] = auto_pad_ == AutoPad::kSameUpper ? shared / 2 : shared - shared / 2;
  geometry.pads_end[axis] = total - geometry.pads_begin[axis];
}

Geometry Window::over(at::IntArrayRef shape, at::IntArrayRef kernel) const {
  Geometry g = with_defaults(shape, kernel);
  for (size_t i = 0; i < g.axes(); ++i) {
    if (auto_pad_ == AutoPad::kSameUpper || auto_pad_ == AutoPad::kSameLower) {
      g.output.push_back(ceil_div(g.input[i], g.strides[i]));
      split_padding(g, i, std::max<int64_t>((g.output[i] - 1) * g.strides[i] + g.extent(i) - g.input[i], 0));
      continue;
    }
    const int64_t room = g.input[i] + g.pads_begin[i] + g.pads_end[i] - g.extent(i);
    const bool rounds_up = ceil_mode_ && auto_pad_ == AutoPad::kNotSet;
    int64_t size = (rounds_up ? ceil_div(room, g.strides[i]) : -ceil_div(-room, g.strides[i])) + 1;
    // ONNX's shape inference divides toward zero, so a pool's first window may overhang by less than a stride.
    if (is_pool_ && !rounds_up && g.input[i] > 0) size = room / g.strides[i] + 1;
    // A window that would start in the end padding is dropped.
    if (rounds_up && (size - 1) * g.strides[i] >= g.input[i] + g.pads_begin[i]) --size;
    require(size >= 0, "a window of {} does not fit axis {}, which has {} elements", g.extent(i), i + 2, g.input[i]);
    g.output.push_back(size);
  }
  return g;
}

Geometry Window::transposed_over(at::IntArrayRef shape, at::IntArrayRef kernel) const {
  Geometry g = with_defaults(shape, kernel);
  const Ints extra = or_filled(output_padding_, g.axes(), 0, "output_padding");
  // Some files put batch and channels in output_shape too.
  const size_t skipped = output_shape_.size() == shape.size() ? 2 : 0;
  require(output_shape_.empty() || output_shape_.size() == g.axes() + skipped, "output_shape must have {} elements",
          g.axes());
  for (size_t i = 0; i < g.axes(); ++i) {
    const int64_t full = (g.input[i] - 1) * g.strides[i] + g.extent(i) + extra[i];
    if (!output_shape_.empty()) {
      split_padding(g, i, full - output_shape_[skipped + i]);
    } else if (auto_pad_ == AutoPad::kSameUpper || auto_pad_ == AutoPad::kSameLower) {
      split_padding(g, i, full - g.input[i] * g.strides[i]);
    }
    g.output.push_back(full - g.pads_begin[i] - g.pads_end[i]);
    require(g.output[i] >= 0, "the pads of axis {} exceed the output", i + 2);
  }
  return g;
}

}  // namespace rushlight::ops
