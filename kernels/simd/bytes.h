// Functions of rows of uint8.
#pragma once

#include "kernels/simd/products.h"

namespace rushlight::simd {

/// The sum of two quantized numbers in steps of a third quantization is a * a_factor + b * b_factor + offset.
struct ByteSum {
  float a_factor;
  float b_factor;
  float offset;
  Levels levels;
};

struct ByteKernels {
  /// out = in - zero_point
  void (*widen)(float* out, const uint8_t* in, int64_t count, int32_t zero_point);
  /// Rounds and saturates.
  void (*narrow)(uint8_t* out, const float* in, int64_t count);
  void (*add)(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t count, const ByteSum& sum);
  /// Does to rows of exact sums what a product of bytes does to its own.
  void (*finish_sums)(void* out, Output output, const float* sums, int64_t rows, int64_t columns,
                      const IntegerScaling& scaling, const Epilogue& epilogue);
};
const ByteKernels& bytes();

}  // namespace rushlight::simd
