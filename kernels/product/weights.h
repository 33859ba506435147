#pragma once

#include "kernels/product/codes.h"

namespace rushlight::kernels {

/// A constant right operand that is packed when it is first used, and then no longer held in its first form. Nodes that
/// use the same weights share their packed form.
class Weights {
 public:
  /// The arguments are those of `pack_matrix`.
  explicit Weights(const Tensor& matrix, int64_t taps = 1);
  explicit Weights(const Codes& codes);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  const Panels& panels() const;

  /// Multiplies the rows of `x`, which has any layout and `depth()` elements along its last axis.
  void multiply(const Tensor& x, const Destination& y) const;

  struct State;

 private:
  int64_t depth_;
  int64_t columns_;
  int64_t padded_depth_;
  std::shared_ptr<State> state_;
};

}  // namespace rushlight::kernels
