#include "kernels/product/quantized.h"

#include <algorithm>
#include <cmath>

namespace rushlight::kernels {
namespace {

// Unsigned weights and their zero points both move down by this.
constexpr int64_t kHalfOfAByte = 128;

// Padded, so that the last vector can be read whole.
template <class T>
std::vector<T> by_column(const Tensor& values, int64_t columns) {
  const Tensor padded = at::constant_pad_nd(values.expand({columns}), {0, simd::kMaxLanes});
  return {padded.const_data_ptr<T>(), padded.const_data_ptr<T>() + padded.numel()};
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
  Tensor y = allocate(x.sizes(), at::kByte);
  parallel_ranges(x.numel(), 1, [&](int64_t begin, int64_t end) {
    simd::rows().quantize(y.data_ptr<uint8_t>() + begin, floats(x) + begin, end - begin, scale, zero_point);
  });
  return y;
}

QuantizedWeights::QuantizedWeights(const Tensor& weights, const Tensor& scale, const Tensor& zero_point)
    : QuantizedWeights(is_unsigned(weights) ? weights.bitwise_xor(kHalfOfAByte).view(at::kChar) : weights, scale,
                       zero_point, is_unsigned(weights) ? kHalfOfAByte : 0) {}

QuantizedWeights::QuantizedWeights(const Tensor& signed_weights, const Tensor& scale, const Tensor& zero_point,
                                   int64_t shift)
    : weights_(signed_weights), scales_(by_column<float>(scale, columns())) {
  const Tensor zero_points = zero_point.to(at::kInt) - shift;
  if (zero_points.any().item<bool>()) zero_points_ = by_column<int32_t>(zero_points, columns());
  column_sums_.resize(scales_.size());
  const Tensor rows = signed_weights.contiguous();
  const int64_t width = rows.size(1);
  for (const auto* row = rows.const_data_ptr<int8_t>(); row != rows.const_data_ptr<int8_t>() + rows.numel();
       row += width) {
    int32_t* sums = column_sums_.data();
#pragma omp simd
    for (int64_t n = 0; n < width; ++n) sums[n] += row[n];
  }
}

void QuantizedWeights::multiply(const Tensor& x, float scale, int32_t zero_point, const Tensor& y,
                                const simd::Epilogue& steps) const {
  std::vector<int32_t> offsets(column_sums_.size());
  Floats scales(scales_.size());
  std::ranges::transform(column_sums_, offsets.begin(),
                         [&](int32_t sum) { return static_cast<int32_t>(int64_t{sum} * zero_point); });
  std::ranges::transform(scales_, scales.begin(), [&](float factor) { return factor * scale; });

  const int64_t missing = -depth() & 3;  // A row is read in words of four.
  const Tensor rows = dense(missing == 0 ? x : at::constant_pad_nd(x, {0, missing}));
  const Tensor row_sums =
      zero_points_.empty() ? Tensor{} : (x.sum(-1, false, at::kInt) - zero_point * weights_.depth()).contiguous();
  simd::Dequantization by{.offsets = offsets.data(), .scales = scales.data()};
  if (row_sums.defined())
    std::tie(by.zero_points, by.row_sums) = std::pair(zero_points_.data(), row_sums.const_data_ptr<int32_t>());
  kernels::multiply({rows.const_data_ptr(), x.numel() / depth(), rows.size(-1)}, weights_.panels(),
                    {y.data_ptr<float>(), columns(), steps, by});
}

}  // namespace rushlight::kernels
