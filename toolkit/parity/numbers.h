// Values of any kind as flat lists of numbers, and the distances between them.
#pragma once

#include "rushlight/parity.h"
#include "toolkit/parity/rounding.h"

namespace rushlight::parity {

using Values = std::vector<Value>;

/// Masks use numbers near the largest float for minus infinity. Those say nothing about a tensor's scale.
inline constexpr double kMaskedFrom = 1e30;

/// The kind and the shapes of a value, and the keys of its maps. Values can be measured only if these are equal.
std::string layout_of(const Value& value);
/// The type of the first tensor in a value.
ElementType leaf_type(const Value& value);
/// `value` with its numbers in the types that `like` has.
Value converted_like(const Value& value, const Value& like);

/// All elements of a value in one vector, of doubles or of integers. A string stands as its hash.
Tensor numbers_of(const Value& value, at::ScalarType dtype = at::kDouble);
/// The same for those of the values that have the layout of `reference`.
Tensors numbers_of_alike(const Values& values, const Value& reference);
inline std::span<const double> span_of(const Tensor& doubles) {
  return {doubles.const_data_ptr<double>(), static_cast<size_t>(doubles.numel())};
}
inline bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

Distance distance_of(std::span<const double> actual, std::span<const double> expected, const Format& held_in);
/// Infinite if the layouts differ, or if just one of the two has NaN or infinity somewhere.
Distance distance_between(const Value& actual, const Value& expected, const Format& held_in = at::kFloat);
/// One of two values that a suspect gave for one name. Throws if they differ.
Value agreed(const std::string& name, const Value& first, const Value& second);
/// The largest difference between a reference and its samples that is not `unit` of an element, or a few times that.
double spread_among(std::span<const double> reference, const Tensors& samples, double unit);
/// The largest magnitude, masks aside.
double size_of(std::span<const double> numbers, const Format& held_in);

/// The first place, in row-major order, at which `actual` is NaN or infinite and `expected` is a number.
std::optional<int64_t> first_lost_number(const Value& actual, const Value& expected);
/// "[0,3] is inf, expected 1000000".
std::string describe_element(const Value& actual, const Value& expected, int64_t flat);

}  // namespace rushlight::parity
