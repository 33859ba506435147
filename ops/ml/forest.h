#pragma once

#include "ops/common.h"

namespace rushlight::ops::ml {

/// A tree's node as a file describes it.
struct TreeNode {
  /// In the order of TreeEnsemble's numbers, then kLeaf.
  enum class Test : uint8_t { kLessEqual, kLess, kGreaterEqual, kGreater, kEqual, kNotEqual, kMember, kLeaf };
  struct Vote {
    int64_t target;
    double weight;
  };

  Test test = Test::kLeaf;
  bool missing_is_true = false;
  int64_t feature = 0;
  double threshold = 0;
  Doubles members;
  size_t if_true = 0;
  size_t if_false = 0;
  std::vector<Vote> votes;
};

/// In the order of TreeEnsemble's numbers.
enum class Aggregate : uint8_t { kAverage, kSum, kMin, kMax };

/// Decision trees, laid out so that many rows walk one tree together without a branch.
class Forest {
 public:
  Forest(const std::vector<TreeNode>& nodes, const std::vector<size_t>& roots, int64_t targets, Aggregate aggregate);

  /// [rows, features] of any numeric type to [rows, targets] of double, on the host.
  Tensor operator()(const Tensor& x) const;

  struct Tables;

 private:
  std::shared_ptr<const Tables> tables_;
};

}  // namespace rushlight::ops::ml
