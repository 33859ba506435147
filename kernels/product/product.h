// The one matrix product under Linear, Conv, attention, the recurrent cells and compiled bodies. How its right operand
// is stored and what it writes are parameters.
#pragma once

#include "kernels/product/panels.h"

namespace rushlight::kernels {

/// The left operand: uint8 for weights that are bytes, and otherwise floats. Distances are in bytes.
struct Rows {
  static constexpr std::array<int64_t, 1> kWhole{0};

  const void* data = nullptr;
  int64_t count = 0;
  int64_t stride = 0;
  const int64_t* offsets = nullptr;            ///< Of each row, if they are not evenly spaced.
  std::span<const int64_t> segments = kWhole;  ///< A row is pieces of equal length that start here.

  static Rows of(const float* data, int64_t count, int64_t float_stride) {
    return {data, count, float_stride * simd::kWord};
  }
};

struct Destination {
  void* data = nullptr;
  int64_t stride = 0;  ///< In elements.
  simd::Epilogue epilogue;
  /// These two serve weights that are bytes.
  simd::Output type = simd::Output::kFloats;
  const simd::IntegerScaling* scaling = nullptr;
  /// Visits the panels last to first. Alternating keeps weights that barely fit in the cache.
  bool backwards = false;
};

/// c = epilogue(a * b), on several threads if that pays. The depth must not be 0. Codes need rows that are evenly
/// spaced and whole.
void multiply(const Rows& a, const Panels& b, const Destination& c);
/// One block of the same, on the calling thread. It starts at a panel, and `b` is not of codes.
void multiply_block(const Rows& a, const Panels& b, const Destination& c, const Block& block);

}  // namespace rushlight::kernels
