// The right operand of a product, as its kernels read it.
#pragma once

#include "kernels/common.h"
#include "kernels/simd/codes.h"

namespace rushlight::kernels {

/// A matrix that is cut into panels of a few vectors' width, each of which lies in memory row by row.
struct Panels {
  const char* data = nullptr;
  int64_t depth = 0;  ///< In words of the left operand.
  int64_t columns = 0;
  /// 0 if the matrix is packed into panels. Otherwise it is row-major, with rows this many bytes
  /// apart, and each can be read up to a multiple of the vector width.
  int64_t row_stride = 0;
  simd::Storage storage = simd::Storage::kFloats;
  /// It is likely to be outside the cache, so each panel is prefetched during the one before.
  bool is_cold = false;
  /// The panels from this column on lie apart from those before.
  const char* rest = nullptr;
  int64_t rest_from = INT64_MAX;
  /// Only for codes, which lie in strips.
  simd::CodeFormat format;
  /// The left operand may be rounded to 16 bits, block by block.
  bool allows_rounding = false;

  /// The packed panel that starts at a column.
  const char* panel_at(int64_t column) const {
    const int64_t column_bytes = depth * simd::bytes_of(storage);
    return column < rest_from ? data + column * column_bytes : rest + (column - rest_from) * column_bytes;
  }
};

/// How many elements a packed matrix has.
int64_t packed_size(int64_t depth, int64_t columns);
/// Packs a matrix of words with any strides, on the calling thread.
Panels pack(float* destination, const float* source, int64_t depth, int64_t columns, int64_t depth_stride,
            int64_t column_stride);

/// Panels, and the memory that they lie in.
struct Packed {
  Panels panels;
  Tensors memory;
};

/// `matrix` is [depth, columns] of float, float16, bfloat16 or int8. Rows of floats may be channels of so many `taps`
/// each, as a convolution's are, and are then packed tap by tap. If nothing else sees the matrix, it may be packed in
/// its own memory. `is_overwritten` is set before that begins.
Packed pack_matrix(const Tensor& matrix, int64_t taps, bool& is_overwritten);

}  // namespace rushlight::kernels
