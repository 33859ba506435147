// The one matrix product under Linear, Conv, attention, the recurrent cells and compiled bodies.
#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// The right operand, in words of four bytes: a float, or four int8 that follow each other in a column.
struct Panels {
  const char* data = nullptr;
  int64_t depth = 0;  ///< In words.
  int64_t columns = 0;
  /// 0 if the matrix is packed into panels. Otherwise it is row-major, with rows this many bytes
  /// apart, and each can be read up to a multiple of the vector width.
  int64_t row_stride = 0;
  bool is_integer = false;
  /// It is likely to be outside the cache, so each panel is prefetched during the one before.
  bool is_cold = false;
  /// The panels from this column on lie apart from those before.
  const char* rest = nullptr;
  int64_t rest_from = INT64_MAX;

  /// The packed panel that starts at a column.
  const char* panel_at(int64_t column) const {
    return column < rest_from ? data + column * depth * 4 : rest + (column - rest_from) * depth * 4;
  }
};

/// How many words `pack` writes.
int64_t packed_size(int64_t depth, int64_t columns);
/// Packs a matrix with any strides, counted in words, on the calling thread.
Panels pack(float* destination, const float* source, int64_t depth, int64_t columns, int64_t depth_stride,
            int64_t column_stride);

/// A constant matrix that is packed when it is first used, and then no longer held in its first form.
class Weights {
 public:
  /// `matrix` is [depth, columns] of float or int8. Nodes that use the same matrix share its packed form.
  /// Its rows may be channels of so many `taps` each, as a convolution's are. They are then packed tap by tap.
  explicit Weights(const Tensor& matrix, int64_t taps = 1);

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  const Panels& panels() const;

  struct State;

 private:
  int64_t depth_;
  int64_t columns_;
  std::shared_ptr<State> state_;
};

/// The left operand. Distances are in bytes.
struct Rows {
  static constexpr std::array<int64_t, 1> kWhole{0};

  const void* data = nullptr;
  int64_t count = 0;
  int64_t stride = 0;
  const int64_t* offsets = nullptr;            ///< Of each row, if they are not evenly spaced.
  std::span<const int64_t> segments = kWhole;  ///< A row is pieces of equal length that start here.

  static Rows of(const float* data, int64_t count, int64_t float_stride) { return {data, count, float_stride * 4}; }
};

struct Destination {
  float* data = nullptr;
  int64_t stride = 0;  ///< In floats.
  simd::Epilogue epilogue;
  simd::Dequantization dequantization;
  /// Visits the panels last to first. Alternating keeps weights that barely fit in the cache.
  bool backwards = false;
};

/// c = epilogue(a * b), on several threads if that pays. The depth must not be 0.
void multiply(const Rows& a, const Panels& b, const Destination& c);

}  // namespace rushlight::kernels
