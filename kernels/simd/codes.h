// Weights of 2, 4 or 8 bits, with a scale and a zero point for each block of a column.
//
// They are packed in strips that are one vector wide. A strip holds one block after the other: its scales, its zero
// points, and then its codes, in rows of 32-bit words. A word has the codes at even depths in its low half.
#pragma once

#include "kernels/simd/products.h"

namespace rushlight::simd {

struct CodeFormat {
  enum class ZeroPoints : uint8_t { kMiddle, kBytes, kFloats };

  int64_t bits = 0;
  int64_t block_size = 0;
  bool has_half_scales = false;
  ZeroPoints zero_points = ZeroPoints::kMiddle;

  /// These four count for one block of one column.
  int64_t scale_bytes() const { return has_half_scales ? 2 : 4; }
  int64_t zero_point_bytes() const {
    return zero_points == ZeroPoints::kFloats ? 4 : zero_points == ZeroPoints::kBytes ? 1 : 0;
  }
  int64_t words() const { return block_size * bits / 32; }
  int64_t bytes() const { return scale_bytes() + zero_point_bytes() + words() * kWord; }
};

/// Some blocks of one strip.
struct Strip {
  const CodeFormat& format;
  const char* data;
  int64_t blocks;
};

/// A block of a row that is rounded to int16.
struct RoundedBlock {
  float scale;
  int32_t sum;
};

/// Rows of A that are rounded to int16, times an expanded panel, over some blocks.
struct PairJob {
  int64_t rows;
  int64_t columns;
  int64_t blocks;
  int64_t block_size;
  const int16_t* a;
  int64_t a_stride;
  const RoundedBlock* a_blocks;
  int64_t a_block_stride;
  const int32_t* b;  ///< A panel of full width, like its scales.
  const float* b_scales;
  float* c;
  int64_t c_stride;
  bool is_first;  ///< Otherwise the sums are added to C.
};

/// All but `expand` need zero points that are bytes or the middle code.
struct CodeKernels {
  /// `multiply` takes no more rows.
  static constexpr int64_t kMostRows = 4;

  /// Decodes the strip in registers, and writes the sums of its first `columns` columns.
  void (*multiply)(float* c, int64_t c_stride, int64_t columns, const float* a, int64_t a_stride, int64_t rows,
                   const Strip& strip);
  /// Writes a vector of (code - zero point) * scale for each depth. They lie a panel's width apart.
  void (*expand)(float* out, const Strip& strip);
  /// Likewise a vector of pairs of int16, code - zero point, for each two depths, and one of scales for each block.
  void (*expand_pairs)(int32_t* out, float* scales, const Strip& strip);
  /// Rounds each block of a row to int16 times a scale of its own. Returns false if that cannot hold the row.
  bool (*round_blocks)(int16_t* out, RoundedBlock* rounded, const float* row, int64_t blocks, int64_t block_size);
  void (*multiply_pairs)(const PairJob& job);
  /// As `multiply`, for one such row.
  void (*multiply_rounded)(float* c, int64_t columns, const int16_t* a, const RoundedBlock* rounded,
                           const Strip& strip);
};
const CodeKernels& codes();

}  // namespace rushlight::simd
