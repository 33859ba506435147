#include "kernels/common.h"

#include <cmath>

namespace rushlight::kernels {

bool is_exact_weight(float weight) {
  constexpr float kFinestFraction = 256;
  return std::trunc(weight * kFinestFraction) == weight * kFinestFraction;
}

Tensor dense(const Tensor& x, at::MemoryFormat format) {
  return x.is_contiguous(format) ? x : allocate(x.sizes(), x.scalar_type(), format).copy_(x);
}

void finish_rows(const Tensor& y, int64_t columns, const simd::Epilogue& epilogue) {
  auto* data = y.data_ptr<float>();
  parallel_ranges(y.numel() / columns, columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      simd::rows().finish(data + row * columns, columns, epilogue.at(row * columns, 0));
  });
}

}  // namespace rushlight::kernels
