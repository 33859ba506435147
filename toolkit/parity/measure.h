// Comparing one value with what is expected of it.
#pragma once

#include "rushlight/parity.h"
#include "toolkit/parity/rounding.h"

namespace rushlight::parity {

/// What one value is held to.
struct Expectation {
  Value reference;             ///< In float64.
  std::vector<Value> samples;  ///< What honest rounding gave, in a few trials.
  std::vector<Value> ties;     ///< What the node gave with its inputs at the edges of their bounds.
  Arithmetic arithmetic;
  at::ScalarType held_in = at::kFloat;  ///< The type that the suspect keeps real numbers in.
  /// Integers are computed from others that a near-tie has changed, so they may be off anywhere.
  bool follows_a_tie = false;
  std::optional<std::pair<double, double>> fixed;  ///< atol and rtol.
};

struct Measurement {
  Distance distance;
  double excess = 0;
  std::string worst_element;
  int64_t wrong = 0;
  int64_t count = 0;
  int64_t new_nans = 0;        ///< Among the wrong elements.
  int64_t new_infinities = 0;  ///< Likewise.
  int64_t ties = 0;            ///< Elements that differ, but which a near-tie explains.
  double looseness = 0;        ///< The part of the bound that all elements share, over the largest element.
  std::array<int64_t, 9> histogram{};
};

/// The kind and the shapes of a value, and the keys of its maps. Values can be measured only if these are equal.
std::string layout_of(const Value& value);
/// The type of the first tensor in a value.
ElementType leaf_type(const Value& value);
/// `value` with its numbers in the types that `like` has.
Value converted_like(const Value& value, const Value& like);

Measurement measure(const Value& actual, const Expectation& expected);
/// Infinite if the layouts differ, or if just one of the two has NaN or infinity somewhere.
Distance distance_between(const Value& actual, const Value& expected, at::ScalarType held_in = at::kFloat);
/// The largest difference between a real tensor and its samples that is not `unit` of an element, or a few times that.
double spread_of(const Value& reference, const std::vector<Value>& samples, double unit);
/// Where `actual` is NaN or infinite and `expected` is a number.
bool loses_numbers(const Value& actual, const Value& expected);
bool has_nan(const Value& value);

}  // namespace rushlight::parity
