// Weights that stay in their few bits.
#pragma once

#include "kernels/product/product.h"

namespace rushlight::kernels {

/// A matrix whose elements are (code - zero point) * scale, with the last two shared by each block of a column.
struct Codes {
  int64_t depth = 0;
  int64_t bits = 0;        ///< 2, 4 or 8.
  int64_t block_size = 0;  ///< A multiple of 16.
  /// Whether the codes, and zero points that are bytes, share their bytes along the depth, low bits first. They are
  /// then unsigned, and a column's codes are contiguous and fill its last block. Otherwise each has a byte, and may be
  /// signed.
  bool is_packed = false;
  bool is_signed = false;
  /// All three have the columns as their second axis. The zero points are of the codes' kind, or real. If they are
  /// undefined, each is the middle code where those are packed, and otherwise 0.
  Tensor codes;
  Tensor scales;
  Tensor zero_points;
  bool allows_rounding = false;  ///< As in `Panels`.
};

Packed pack_codes(const Codes& codes);
/// `multiply`, for this storage.
void multiply_codes(const Rows& a, const Panels& b, const Destination& c);

}  // namespace rushlight::kernels
