#include "kernels/product/quantized.h"

#include <algorithm>
#include <cmath>

namespace rushlight::kernels {
namespace {

// Padded, so that the last vector can be read whole.
template <class T>
std::vector<T> by_column(const Tensor& values, int64_t columns) {
  const Tensor padded = at::constant_pad_nd(values.expand({columns}), {0, simd::kMaxLanes});
  return {padded.const_data_ptr<T>(), padded.const_data_ptr<T>() + padded.numel()};
}

// Padded likewise. libtorch would first copy the matrix as int32.
std::vector<int32_t> sum_columns(const Tensor& matrix) {
  const bool by_columns = matrix.t().is_contiguous();
  const Tensor lines = by_columns ? matrix.t() : matrix.contiguous();
  const int64_t length = lines.size(1);
  std::vector<int32_t> result(static_cast<size_t>(matrix.size(1) + simd::kMaxLanes));
  int32_t* sums = result.data();
  const auto* line = lines.const_data_ptr<int8_t>();
  for (int64_t i = 0; i < lines.size(0); ++i, line += length) {
    if (by_columns) {
      int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t k = 0; k < length; ++k) sum += line[k];
      sums[i] = sum;
    } else {
#pragma omp simd
      for (int64_t n = 0; n < length; ++n) sums[n] += line[n];
    }
  }
  return result;
}

bool is_unsigned(const Tensor& weights) { return weights.scalar_type() == at::kByte; }

}  // namespace

std::optional<std::pair<float, float>> range_with_zero(const Tensor& x) {
  const float* data = floats(x);
  std::mutex mutex;
  std::pair<float, float> range;
  bool has_nan = false;
  parallel_ranges(x.numel(), 1, [&](int64_t begin, int64_t end) {
    const auto [low, high] = simd::rows().range(data + begin, end - begin);
    const std::scoped_lock lock(mutex);
    range = {std::min(range.first, low), std::max(range.second, high)};
    has_nan |= std::isnan(low);
  });
  return has_nan ? std::nullopt : std::optional(range);
}

Tensor quantize_to_bytes(const Tensor& x, float scale, uint8_t zero_point) {
  Tensor y = allocate_like(x, at::kByte);
  parallel_ranges(x.numel(), 1, [&](int64_t begin, int64_t end) {
    simd::rows().quantize(y.data_ptr<uint8_t>() + begin, floats(x) + begin, end - begin, scale, zero_point);
  });
  return y;
}

Floats column_scales(const Tensor& scale, int64_t columns) { return by_column<float>(scale, columns); }

QuantizedWeights::QuantizedWeights(const Tensor& matrix, const Tensor& scale, const Tensor& zero_point)
    : QuantizedWeights(is_unsigned(matrix) ? matrix.bitwise_xor(kHalfOfAByte).view(at::kChar) : matrix, scale,
                       zero_point, is_unsigned(matrix) ? kHalfOfAByte : 0) {}

QuantizedWeights::QuantizedWeights(const Tensor& signed_matrix, const Tensor& scale, const Tensor& zero_point,
                                   int64_t shift)
    : weights_(signed_matrix),
      column_sums_(sum_columns(signed_matrix)),
      scales_(column_scales(scale, weights_.columns())) {
  const Tensor zero_points = zero_point.to(at::kInt) - shift;
  if (!zero_points.any().item<bool>()) return;
  zero_points_ = by_column<int32_t>(zero_points, weights_.columns());
  for (size_t i = 0; i < column_sums_.size(); ++i)
    column_sums_[i] = static_cast<int32_t>(column_sums_[i] - zero_points_[i] * round_up(weights_.depth(), simd::kWord));
}

}  // namespace rushlight::kernels
