#pragma once

#include "ops/common.h"

namespace rushlight::ops::microsoft {

/// Each byte of the last axis becomes several, low bits first. A tensor of any other type is given back.
Tensor unpack(const Tensor& bytes, int64_t bits);

/// The attributes of MatMulNBits: [columns, depth] weights of a few bits, with a scale for each block of a column.
struct BlockwiseMatrix {
  int64_t depth;
  int64_t columns;
  int64_t bits;
  int64_t block_size;
  int64_t blocks;

  explicit BlockwiseMatrix(const Node& node);

  /// [columns, bytes]: each column's codes, low bits first, padded to whole blocks.
  Tensor codes(const Tensor& packed) const;
  /// [columns, blocks] of each.
  Tensor scales(const Tensor& given) const;
  Tensor zero_points(const OptionalTensor& given, at::Device device = at::kCPU) const;
};

}  // namespace rushlight::ops::microsoft
