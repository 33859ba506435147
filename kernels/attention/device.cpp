// What the fast plan fuses on an accelerator, where the kernels are libtorch's.
#include "kernels/attention/device.h"

namespace rushlight::kernels {

// libtorch's fused attention is not used. It overflows a mask of float's lowest number to -infinity, gives zeros
// where Softmax gives NaN, and is chosen by settings of the process.
Tensor device_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& bias, float scale,
                        bool nan_to_zero) {
  constexpr int64_t kScoresAtOnce = int64_t{1} << 26;  // 256 MB, which bounds the memory that a long sequence takes.
  const int64_t length = query.size(-2);
  const int64_t matrices = query.numel() / length / query.size(-1);
  const int64_t block = std::max<int64_t>(kScoresAtOnce / (matrices * keys.size(-1)), 1);
  at::DimVector shape(query.sizes());
  shape.back() = values.size(-1);
  // Heads lie side by side in memory, so that merging them afterwards moves nothing.
  const Tensor y = shape.size() == 4
                       ? at::empty({shape[0], length, shape[1], shape[3]}, query.options()).transpose(1, 2)
                       : at::empty(shape, query.options());
  for (int64_t first = 0; first < length; first += block) {
    const auto rows = [&](const Tensor& x) {
      return x.dim() < 2 || x.size(-2) == 1 ? x : x.slice(-2, first, first + block);
    };
    Tensor scores = at::matmul(rows(query), keys);
    scores = bias.defined() ? at::add(rows(bias), scores, scale) : scores.mul_(scale);
    scores = scores.softmax(-1);
    if (nan_to_zero) scores.nan_to_num_(0);
    Tensor result = rows(y);
    at::matmul_out(result, scores, values);
  }
  return y;
}

}  // namespace rushlight::kernels
