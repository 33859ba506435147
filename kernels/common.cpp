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

bool have_one_layout(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  for (int64_t axis = 0; axis < a.dim(); ++axis) {
    if (a.size(axis) != 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

Tensor allocate_like(const Tensor& x, at::ScalarType dtype) {
  Tensor y = allocate(x.sizes(), dtype);
  y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides());
  return y;
}

Tensor other_width(const Tensor& given) {
  const Tensor x = without_gaps(given);
  const bool widens = x.scalar_type() == at::kHalf;
  Tensor y = allocate_like(x, widens ? at::kFloat : at::kHalf);
  parallel_ranges(x.numel(), 1, [&](int64_t begin, int64_t end) {
    widens ? simd::rows().widen_halves(y.data_ptr<float>() + begin, x.const_data_ptr<at::Half>() + begin, end - begin)
           : simd::rows().round_to_halves(y.data_ptr<at::Half>() + begin, floats(x) + begin, end - begin);
  });
  return y;
}

void finish_rows(const Tensor& y, int64_t columns, const simd::Epilogue& epilogue) {
  auto* data = y.data_ptr<float>();
  parallel_ranges(y.numel() / columns, columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      simd::rows().finish(data + row * columns, columns, epilogue.at(row * columns, 0));
  });
}

}  // namespace rushlight::kernels
