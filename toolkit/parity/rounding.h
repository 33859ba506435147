// How much honest rounding may change the result of a node.
#pragma once

#include "rushlight/kernel.h"

namespace rushlight::parity {

/// A bound is this many times what rounding is estimated to do.
inline constexpr double kMargin = 8;
/// Runtimes approximate Erf, Exp, Tanh and their like to about this.
inline constexpr double kApproximation = 1e-6;

/// A bound for honest noise among numbers of the size `scale`. What float32 does to a fused or reordered computation is
/// known only roughly, but a wide margin costs nothing there. Larger noise comes from short types and from
/// quantization, which the samples imitate well, and so it is given the smaller `margin`.
double bound_for(double noise, double scale, double margin);

/// A way to hold real numbers.
struct Format {
  std::string_view name;
  double epsilon;  ///< The distance from 1 to the next number.
  double largest;
  double tiniest;  ///< A runtime may give zero for less.
  bool is_only_for_products = false;

  /// Any type but float16, bfloat16 and the doubles counts as float.
  Format(at::ScalarType dtype);
  /// Nothing for Precision::kModel.
  static std::optional<Format> of(Precision precision);
};
inline double epsilon_of(at::ScalarType dtype) { return Format(dtype).epsilon; }
bool is_real(const Value& value);
bool is_real(ElementType type);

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
  /// It adds and multiplies numbers that are all round, which gives the same in any order.
  bool counts = false;
  /// It is a product or a convolution, for which a GPU may use TF32.
  bool multiplies = false;
  /// Its integers or strings name something, so that a number between two right answers is no answer.
  bool gives_labels = false;
  /// It rounds to the steps of a quantization.
  bool quantizes = false;
  /// It may round its first input to 8 bits, in a way that is left to the runtime.
  bool quantizes_its_input = false;
  /// The error of its approximation is beside 1, if it is a kActivation, and otherwise beside its result.
  bool is_approximated = false;

  static Arithmetic of(const Node& node, const std::vector<Value>& inputs);

  /// The relative error of a result that a runtime holds in `format`. Sums are kept in float or better.
  double unit(const Format& format) const;
};

/// Moves each element by up to `amount` times itself. Equal numbers move alike, as they would in rounding, so ties
/// stay. With `spare_round_numbers`, integers and short fractions stay: arithmetic on sizes is exact in any runtime.
Tensor jitter(const Tensor& x, double amount, uint64_t seed, bool spare_round_numbers);
/// Moves each element that is not zero by up to `amount`, and equal numbers alike.
Tensor nudge(const Tensor& x, double amount, uint64_t seed);
/// +1 or -1 for each element, as a double, alike for equal numbers.
Tensor signs_for(const Tensor& x, uint64_t seed);
/// Whether each element is an integer or a short fraction.
Tensor is_round(const Tensor& x);

}  // namespace rushlight::parity
