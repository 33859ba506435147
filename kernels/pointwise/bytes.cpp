#include "kernels/pointwise/bytes.h"

namespace rushlight::kernels {
namespace {

const uint8_t* bytes_of(const Tensor& x) { return static_cast<const uint8_t*>(x.const_data_ptr()); }

// Calls `function(out, in, count)` on parts of a tensor.
template <class Function>
Tensor map_bytes(const Tensor& given, at::ScalarType dtype, const Function& function) {
  const Tensor x = without_gaps(given);
  Tensor y = allocate_like(x, dtype);
  parallel_ranges(x.numel(), 1, [&, out = static_cast<uint8_t*>(y.data_ptr())](int64_t begin, int64_t end) {
    function(out + begin, bytes_of(x) + begin, end - begin);
  });
  return y;
}

}  // namespace

Tensor look_up(const Tensor& x, const Tensor& table) {
  return map_bytes(x, at::kByte, [&](uint8_t* out, const uint8_t* in, int64_t count) {
    const uint8_t* entries = bytes_of(table);
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) out[i] = entries[in[i]];
  });
}

Tensor add_bytes(const Tensor& a, const Tensor& b, const simd::ByteSum& sum) {
  if (!a.is_non_overlapping_and_dense() || !have_one_layout(a, b)) return {};
  return map_bytes(a, at::kByte, [&](uint8_t* out, const uint8_t* in, int64_t count) {
    simd::bytes().add(out, in, bytes_of(b) + (in - bytes_of(a)), count, sum);
  });
}

Tensor flip_signedness(const Tensor& x) {
  return map_bytes(x, x.scalar_type() == at::kByte ? at::kChar : at::kByte,
                   [](uint8_t* out, const uint8_t* in, int64_t count) {
#pragma omp simd
                     for (int64_t i = 0; i < count; ++i) out[i] = in[i] ^ kHalfOfAByte;
                   });
}

}  // namespace rushlight::kernels
