// What every family of operators needs.
#pragma once

#include <ATen/ATen.h>

#include <limits>

#include "runtime/shapes/sizes.h"
#include "rushlight/carrier.h"
#include "rushlight/registry.h"
#include "support/text.h"

namespace rushlight::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// For an operator that ATen computes only in float and double.
inline constexpr Carry kAsReal = Carry::kHalfAsFloat | Carry::kIntegerAsDouble;

/// Counts a negative axis from the back.
int64_t normalize_axis(int64_t axis, int64_t rank);
/// Also refuses an axis that is named twice.
Ints normalize_axes(Ints axes, int64_t rank);
/// first, first + 1, ..., last - 1.
Ints axis_range(int64_t first, int64_t last);

/// As int64, with negative indices counted from the back. Throws if one is out of range.
Tensor wrap_indices(const Tensor& indices, int64_t size);
/// Fails with `cause` if an index lies outside [lowest, highest]. A device that meets a bad index is lost to the
/// process, and asking it would mean waiting. So there the run goes on with the nearest good one, and fails at its end.
Tensor clamp_or_fail(const Tensor& indices, int64_t lowest, int64_t highest, std::string_view cause);
/// The mean over some axes, which are kept. It is summed in double, so that the mean of equal floats is that float.
Tensor mean_over(const Tensor& x, at::IntArrayRef axes);
/// A vector reshaped so that it broadcasts along one axis of a tensor of this rank.
Tensor along_axis(const Tensor& vector, int64_t axis, int64_t rank);
/// The axes before `axis` as rows, the others as columns.
Tensor flatten_at(const Tensor& x, int64_t axis);
/// `amounts` lists all beginnings, then all ends, of the last axes. A negative amount crops.
Tensor pad_constant(const Tensor& x, at::IntArrayRef amounts, const at::Scalar& fill = 0);

/// Fails if the node sets one of these attributes.
void refuse(const Node& node, std::initializer_list<std::string_view> flags);
/// The dtype that an attribute names by its ONNX number; none if it is absent or 0.
std::optional<at::ScalarType> dtype_attr(const Node& node, std::string_view key);
Tensor double_tensor(const Doubles& values);
Tensor double_tensor(const Floats& values);
/// A list of strings as a tensor of rank 1.
Value string_list(Names items);

/// Applies `function` to a numeric or string tensor in the type that carries it.
template <class Function>
Value carried(Carry modes, const Value& value, const Function& function) {
  const Carrier carrier(modes, {&value, 1});
  return carrier.decode(function(carrier.encode(value)));
}
/// As at::cat, but a part without elements is skipped whatever its sizes, as in ONNX Runtime. Exporters start a growing
/// tensor from one whose sizes are all 0.
Tensor join_along(const Tensors& parts, int64_t axis);
/// Concatenates, or stacks along a new axis, tensors of any one element type.
Value concatenate(std::span<const Value> values, int64_t axis, bool new_axis);

}  // namespace rushlight::ops
