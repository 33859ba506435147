// Comparing one value with what is expected of it.
#pragma once

#include "toolkit/parity/numbers.h"

namespace rushlight::parity {

/// How the elements of a value may differ from the referee's because of near-ties.
enum class Leeway : uint8_t {
  kRange,   ///< They are quantities, and may lie anywhere among the results that the ties give.
  kChoice,  ///< Each must be one of those results.
};

/// What one value is held to.
struct Expectation {
  Value reference;  ///< In float64.
  Values samples;   ///< What honest rounding gave, in a few trials.
  Values ties;      ///< What the node gave with its inputs at the edges of their bounds.
  Arithmetic arithmetic;
  Format held_in = at::kFloat;  ///< How the suspect keeps real numbers.
  Leeway leeway = Leeway::kRange;
  /// For the indices that ArgMax and its like give: which of these name an element that is tied with the right one.
  std::function<Tensor(const Tensor& indices)> is_tied;
  /// Integers are computed from others that a near-tie has changed, so they may be off anywhere.
  bool follows_a_tie = false;
  /// A runtime that shows a value may still compute the later ones by a fused kernel that does not go through it.
  bool may_be_fused = false;
  /// How far an approximated function, or a fused kernel, may be off.
  double approximation = 0;
  /// The size of the terms, where the operator subtracts one that the result does not show.
  double hidden_terms = 0;
  std::optional<std::pair<double, double>> fixed;  ///< atol and rtol.
};

struct Measurement {
  Distance distance;
  double excess = 0;  ///< The error over its bound, in the test where that is largest.
  std::string worst_element;
  int64_t wrong = 0;
  int64_t count = 0;
  int64_t new_nans = 0;        ///< Among the wrong elements.
  int64_t new_infinities = 0;  ///< Likewise.
  int64_t ties = 0;            ///< Elements that differ, but which a near-tie explains.
  std::array<int64_t, 9> histogram{};

  /// What is wrong with the errors taken together; empty if nothing is.
  std::string overall_fault;
  double resolution = 0;
  double noise = 0;  ///< The relative error of the samples, as a root mean square.
  /// Most of the error is one factor on all elements, which rounding does not give.
  bool is_rescaled = false;

  bool passes() const { return wrong == 0 && overall_fault.empty(); }
};

Measurement measure(const Value& actual, const Expectation& expected);

}  // namespace rushlight::parity
