// Dynamic quantization: the quantizer, and its integer product with the scaling that follows it.
#pragma once

#include "kernels/product/weights.h"

namespace rushlight::kernels {

/// The least and the largest of 0 and the elements of a contiguous tensor. Nothing if it holds NaN.
std::optional<std::pair<float, float>> range_with_zero(const Tensor& x);
Tensor quantize_to_bytes(const Tensor& x, float scale, uint8_t zero_point);

/// A constant [depth, columns] matrix of int8 or uint8, with a scale and a zero point for each column or for all.
class QuantizedWeights {
 public:
  QuantizedWeights(const Tensor& matrix, const Tensor& scale, const Tensor& zero_point);

  const Weights& weights() const { return weights_; }
  /// For a product whose left operand and output are quantized so. Floats and int32 take the default output.
  simd::IntegerScaling scaling(simd::Quantization input, simd::Quantization output = {}) const {
    return {input, output, column_sums_.data(), zero_points_.empty() ? nullptr : zero_points_.data(), scales_.data()};
  }

 private:
  QuantizedWeights(const Tensor& signed_matrix, const Tensor& scale, const Tensor& zero_point, int64_t shift);

  Weights weights_;
  std::vector<int32_t> column_sums_;
  std::vector<int32_t> zero_points_;
  Floats scales_;
};

}  // namespace rushlight::kernels
