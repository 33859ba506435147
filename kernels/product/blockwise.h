#pragma once

#include "kernels/product/product.h"

namespace rushlight::kernels {

/// Weights that stay in their few bits. A block of a panel at a time is expanded, and multiplied while it is in the
/// first-level cache.
class BlockwiseWeights {
 public:
  /// `codes` is [words, columns], where a word is 32 bits of a column, held as a float. The other two are [blocks,
  /// columns].
  BlockwiseWeights(int64_t depth, int64_t bits, int64_t block_size, const Tensor& codes, const Tensor& scales,
                   const Tensor& zero_points);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return codes_.columns(); }
  /// y = steps(x * weights), for a contiguous `x`.
  void multiply(const Tensor& x, const Tensor& y, const simd::Epilogue& steps) const;

 private:
  void multiply_panel(const float* x, int64_t rows, const std::array<const Panels*, 3>& parts, int64_t column,
                      float* scratch, float* y, const simd::Epilogue& steps) const;

  int64_t depth_;
  int64_t bits_;
  int64_t block_size_;
  Weights codes_;
  Weights scales_;
  Weights zero_points_;
};

}  // namespace rushlight::kernels
