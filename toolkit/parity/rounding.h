// How much honest rounding may change the result of a node.
#pragma once

#include "rushlight/kernel.h"

namespace rushlight::parity {

/// A bound is this many times what rounding is estimated to do.
inline constexpr double kMargin = 8;

/// The distance from 1 to the next number of a real type.
double epsilon_of(at::ScalarType dtype);
double largest_of(at::ScalarType dtype);
bool is_real(const Value& value);

/// What is known about an operator's arithmetic.
struct Arithmetic {
  enum class Kind : uint8_t {
    kExact,       ///< It moves, picks or compares elements.
    kBasic,       ///< Each result is correctly rounded.
    kSum,         ///< Each result has an error that goes with the size of its terms.
    kActivation,  ///< As kSum, but runtimes approximate it with an absolute error near 1.
  };
  Kind kind = Kind::kSum;
  /// How many roundings of float the error of one result amounts to.
  double growth = 1;
  /// Its real results jump where an input crosses a threshold.
  bool jumps = false;
  bool is_random = false;

  static Arithmetic of(const Node& node, const std::vector<Value>& inputs);

  /// The relative error of a result that a runtime holds in `dtype`. Sums are kept in float or better.
  double unit(at::ScalarType dtype) const;
};

/// Moves each element by up to `amount` times itself. Equal numbers move alike, as they would in rounding, so ties
/// stay. With `spare_round_numbers`, integers and short fractions stay: arithmetic on sizes is exact in any runtime.
Tensor jitter(const Tensor& x, double amount, uint64_t seed, bool spare_round_numbers);
/// +1 or -1 for each element, as a double, alike for equal numbers.
Tensor signs_for(const Tensor& x, uint64_t seed);
/// Whether each element is an integer or a short fraction.
Tensor is_round(const Tensor& x);

}  // namespace rushlight::parity
