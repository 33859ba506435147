#include "ops/common.h"

#include <algorithm>
#include <numeric>

#include "rushlight/device.h"
#include "rushlight/memory.h"

namespace rushlight::ops {

int64_t normalize_axis(int64_t axis, int64_t rank) {
  require(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Ints normalize_axes(Ints axes, int64_t rank) {
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    *axis = normalize_axis(*axis, rank);
    require(std::find(axes.begin(), axis, *axis) == axis, "axis {} is named twice", *axis);
  }
  return axes;
}

Ints axis_range(int64_t first, int64_t last) {
  Ints axes(static_cast<size_t>(std::max<int64_t>(last - first, 0)));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Tensor wrap_indices(const Tensor& indices, int64_t size) {
  require(is_integer(indices.scalar_type()), "indices must be integers, not {}", name_of(indices.scalar_type()));
  const Tensor wide = convert(indices, at::kLong).contiguous();
  if (!wide.is_cpu())
    return clamp_or_fail(wide, -size, size - 1, "an index is out of range").remainder_(std::max<int64_t>(size, 1));
  bool any_negative = false;
  for (const int64_t index : std::span(wide.const_data_ptr<int64_t>(), static_cast<size_t>(wide.numel()))) {
    require(index >= -size && index < size, "index {} is out of range for an axis of size {}", index, size);
    any_negative |= index < 0;
  }
  return any_negative ? at::where(wide < 0, wide + size, wide) : wide;
}

Tensor clamp_or_fail(const Tensor& indices, int64_t lowest, int64_t highest, std::string_view cause) {
  if (indices.numel() == 0) return indices.clone();
  require(lowest <= highest, "{}", cause);
  Tensor clamped = indices.clamp(lowest, highest);
  fail_later_if(clamped != indices, cause);
  return clamped;
}

Tensor mean_over(const Tensor& x, at::IntArrayRef axes) {
  return x.mean(axes, true, x.is_floating_point() ? at::kDouble : x.scalar_type()).to(x.scalar_type());
}

Tensor along_axis(const Tensor& vector, int64_t axis, int64_t rank) {
  Ints shape(static_cast<size_t>(rank), 1);
  shape[static_cast<size_t>(normalize_axis(axis, rank))] = vector.numel();
  return vector.reshape(shape);
}

Tensor flatten_at(const Tensor& x, int64_t axis) {
  const auto split = static_cast<size_t>(axis == x.dim() ? axis : normalize_axis(axis, x.dim()));
  return x.reshape({element_count(x.sizes().slice(0, split)), element_count(x.sizes().slice(split))});
}

Tensor pad_constant(const Tensor& x, at::IntArrayRef amounts, const at::Scalar& fill) {
  if (std::ranges::all_of(amounts, [](int64_t amount) { return amount == 0; })) return x;
  const size_t axes = amounts.size() / 2;
  Ints last_axis_first;
  for (size_t i = axes; i-- > 0;) last_axis_first.insert(last_axis_first.end(), {amounts[i], amounts[axes + i]});
  return at::constant_pad_nd(x, last_axis_first, fill);
}

void refuse(const Node& node, std::initializer_list<std::string_view> flags) {
  for (const std::string_view flag : flags) require(!node.flag(flag), "attribute '{}' is not supported", flag);
}

std::optional<at::ScalarType> dtype_attr(const Node& node, std::string_view key) {
  const auto number = node.attr<int64_t>(key, 0);
  return number == 0 ? std::nullopt : std::optional(dtype_of(element_type_from_number(number)));
}

Tensor double_tensor(const Doubles& values) { return at::tensor(values, at::kDouble); }
Tensor double_tensor(const Floats& values) { return at::tensor(values, at::kDouble); }

Value string_list(Names items) { return Strings{{std::ssize(items)}, std::move(items)}; }

Tensor join_along(const Tensors& parts, int64_t axis) {
  Tensors filled;
  std::ranges::copy_if(parts, std::back_inserter(filled), [](const Tensor& part) { return part.numel() > 0; });
  const Tensors& joined = filled.empty() ? parts : filled;
  return at::cat(joined, normalize_axis(axis, std::ranges::max(joined, {}, &Tensor::dim).dim()));
}

Value concatenate(std::span<const Value> values, int64_t axis, bool new_axis) {
  require(!values.empty(), "there is nothing to concatenate");
  const Carrier carrier(Carry::kBits, values);
  Tensors parts;
  for (const Value& value : values) parts.push_back(carrier.encode(value));
  if (const auto on_device = std::ranges::find_if_not(parts, &Tensor::is_cpu); on_device != parts.end()) {
    for (const at::Device device = on_device->device(); Tensor& part : parts) part = upload(part, device);
  }
  return carrier.decode(new_axis ? at::stack(parts, normalize_axis(axis, parts[0].dim() + 1))
                                 : join_along(parts, axis));
}

}  // namespace rushlight::ops
