#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// Runs pointwise functions in one pass over memory, a small block at a time.
class Stream {
 public:
  using Operands = c10::SmallVector<const Tensor*, 8>;
  /// Registers hold a block each. The operands come first, then the results of the steps. The last is the stream's.
  struct Step {
    simd::SpanOp op;
    size_t result;
    std::array<size_t, 3> operands;
  };

  /// The result is of floats, of bools or of uint8.
  Stream(std::vector<Step> steps, at::ScalarType result_dtype)
      : steps_(std::move(steps)), result_dtype_(result_dtype) {}

  /// Each operand holds one of those three types. The result is undefined if they do not broadcast.
  Tensor operator()(const Operands& operands) const;

 private:
  class Source;

  void run_blocks(const std::vector<Source>& sources, const Tensor& y, int64_t begin, int64_t end) const;

  std::vector<Step> steps_;
  at::ScalarType result_dtype_;
};

}  // namespace rushlight::kernels
