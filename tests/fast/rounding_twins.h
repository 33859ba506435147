// How far rounding may move each element of a graph's values.
#pragma once

#include "tests/support.h"

namespace rushlight::test {

/// A value in float64, and twins of it in whose history each node was disturbed by a little of its own terms. The twins
/// stray where rounding may, and nowhere else: not in a sum of zeros, of whole numbers, or beside an outlier.
class Twins {
 public:
  /// Of an input or a constant.
  explicit Twins(const Tensor& value);
  /// Of the output of a model of one node.
  Twins(const Model& single, const std::vector<Twins>& operands);

  const Tensor& exact() const { return all_[0]; }
  bool is_certain() const;
  /// Empty if each element is as near to the exact one as its twins allow.
  std::string judge(const Tensor& actual) const;

 private:
  Tensor spread() const;

  Tensors all_;  // The exact value, then pairs of twins with opposite disturbances.
};

}  // namespace rushlight::test
