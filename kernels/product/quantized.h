// Dynamic quantization: the quantizer, and its integer product with the scaling that follows it.
#pragma once

#include "kernels/product/product.h"

namespace rushlight::kernels {

/// The least and the largest of 0 and the elements of a contiguous tensor. Nothing if it holds NaN.
std::optional<std::pair<float, float>> range_with_zero(const Tensor& x);
Tensor quantize_to_bytes(const Tensor& x, float scale, uint8_t zero_point);

/// A constant [depth, columns] matrix of int8 or uint8, with a scale and a zero point for each column or for all.
class QuantizedWeights {
 public:
  QuantizedWeights(const Tensor& weights, const Tensor& scale, const Tensor& zero_point);

  int64_t depth() const { return weights_.depth(); }
  int64_t columns() const { return weights_.columns(); }
  /// y = steps((x - zero_point) * scale * weights), for `x` of uint8. The sums are exact.
  void multiply(const Tensor& x, float scale, int32_t zero_point, const Tensor& y, const simd::Epilogue& steps) const;

 private:
  QuantizedWeights(const Tensor& signed_weights, const Tensor& scale, const Tensor& zero_point, int64_t shift);

  Weights weights_;
  std::vector<int32_t> column_sums_;
  std::vector<int32_t> zero_points_;
  Floats scales_;
};

}  // namespace rushlight::kernels
