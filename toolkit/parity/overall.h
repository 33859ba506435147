// Tests of a value's errors taken together. They see what is too small to show in any one element.
#pragma once

#include "toolkit/parity/numbers.h"

namespace rushlight::parity {

/// The differences between some numbers and their reference, as parts of the reference's root mean square.
struct ErrorProfile {
  double norm = 0;    ///< Their root mean square.
  double gain = 0;    ///< The part that a common factor explains.
  double offset = 0;  ///< Their mean.
};

class OverallTest {
 public:
  /// `least_error` is an absolute error that any element may have, whatever the samples show.
  OverallTest(std::span<const double> reference, const Tensors& samples, const Format& held_in, double least_error);

  /// The root mean square of the reference, masks aside.
  double scale() const { return scale_; }
  double noise() const { return noise_.norm; }
  /// The most that honest rounding may give.
  const ErrorProfile& limit() const { return limit_; }
  ErrorProfile profile_of(std::span<const double> numbers) const;

 private:
  std::span<const double> reference_;
  double masked_from_;
  double count_ = 0;
  double scale_ = 0;
  ErrorProfile noise_;
  ErrorProfile limit_;
};

}  // namespace rushlight::parity
