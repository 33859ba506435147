// Weights of 8 bits, and the quantizer that gives them their other operand.
#pragma once

#include "kernels/product/weights.h"

namespace rushlight::kernels {

/// The least and the largest of 0 and the elements of a tensor that has no gaps. Nothing if it holds NaN.
std::optional<std::pair<float, float>> range_with_zero(const Tensor& x);
/// The result is laid out like `x`.
Tensor quantize_to_bytes(const Tensor& x, float scale, uint8_t zero_point);

/// The scale of each column of some 8-bit weights, padded so that the last vector can be read whole.
Floats column_scales(const Tensor& scale, int64_t columns);

/// A constant [depth, columns] matrix of int8 or uint8, with a scale and a zero point for each column or for all.
class QuantizedWeights {
 public:
  QuantizedWeights(const Tensor& matrix, const Tensor& scale, const Tensor& zero_point);

  const Weights& weights() const { return weights_; }
  /// Adds what the weights decide to what the input and the output do.
  simd::IntegerScaling completed(simd::IntegerScaling scaling) const {
    scaling.column_sums = column_sums_.data();
    scaling.zero_points = zero_points_.empty() ? nullptr : zero_points_.data();
    scaling.scales = scales_.data();
    return scaling;
  }

 private:
  QuantizedWeights(const Tensor& signed_matrix, const Tensor& scale, const Tensor& zero_point, int64_t shift);

  Weights weights_;
  std::vector<int32_t> column_sums_;
  std::vector<int32_t> zero_points_;
  Floats scales_;
};

}  // namespace rushlight::kernels
