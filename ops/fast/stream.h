#pragma once

#include "ops/fast/common.h"

namespace rushlight::ops::fast {

/// Runs a graph of pointwise nodes with one output in one pass over memory, a small block at a time.
class Stream {
 public:
  /// The graph's inputs have their element types.
  explicit Stream(const Graph& graph);

  /// Returns false, having done nothing, if the inputs are not what the nodes need.
  bool operator()(Call& call) const;

 private:
  // Registers hold a block each. The graph's inputs come first, then its constants, then the results of the steps.
  struct Step {
    simd::SpanOp op;
    size_t result;
    std::array<size_t, 3> operands;
  };
  class Source;

  void run_blocks(const std::vector<Source>& sources, const Tensor& y, int64_t begin, int64_t end) const;

  std::vector<ElementType> input_types_;
  Tensors constants_;
  std::vector<Step> steps_;
  std::vector<size_t> bounds_;  // Registers that must be single numbers, as Clip's bounds are.
  size_t register_count_ = 0;
  at::ScalarType result_dtype_ = at::kFloat;
};

}  // namespace rushlight::ops::fast
