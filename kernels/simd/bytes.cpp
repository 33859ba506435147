#include "kernels/simd/bytes.h"

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/bytes.cpp"
#include <hwy/foreach_target.h>

#include "kernels/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

template <class Access>
HWY_INLINE Vector load_bytes(const uint8_t* from, Access access) {
  constexpr hn::Rebind<uint8_t, Lanes> kBytes;
  const auto bytes = std::is_same_v<Access, Whole> ? hn::LoadU(kBytes, from) : hn::LoadN(kBytes, from, access.count);
  return hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, bytes));
}

HWY_FLATTEN void widen(float* out, const uint8_t* in, int64_t count, int32_t zero_point) {
  const Vector zero = splat(static_cast<float>(zero_point));
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR { at.store(hn::Sub(load_bytes(in + i, at), zero), out + i); });
}

HWY_FLATTEN void narrow(uint8_t* out, const float* in, int64_t count) {
  const ByteRounder rounder(Levels{});
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR { rounder.store(at.load(in + i), out + i, at); });
}

HWY_FLATTEN void add(uint8_t* out, const uint8_t* a, const uint8_t* b, int64_t count, const ByteSum& given) {
  const ByteSum sum = given;  // No store can alias a copy.
  const ByteRounder rounder(sum.levels);
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const Vector part = hn::MulAdd(load_bytes(a + i, at), splat(sum.a_factor), splat(sum.offset));
    rounder.store(hn::MulAdd(load_bytes(b + i, at), splat(sum.b_factor), part), out + i, at);
  });
}

HWY_FLATTEN void finish_sums(void* out, Output output, const float* sums, int64_t rows, int64_t columns,
                             const IntegerScaling& scaling, const Epilogue& given) {
  const Epilogue epilogue = given;
  const ByteRounder rounder(scaling.levels);
  auto* words = static_cast<float*>(out);
  for_vectors(columns, [&](int64_t column, auto at) HWY_ATTR {
    const Vector scale = hn::Mul(at.load(scaling.scales + column), splat(scaling.factor));
    const Vector bias = epilogue.bias ? at.load(epilogue.bias + column) : splat(0);
    const auto for_rows = [&](const auto& write) HWY_ATTR {
      for (int64_t i = column; i < rows * columns; i += columns) write(at.load(sums + i), i);
    };
    if (output == Output::kBytes) {
      for_rows([&](Vector sum, int64_t i)
                   HWY_ATTR { rounder.store(hn::MulAdd(sum, scale, bias), static_cast<uint8_t*>(out) + i, at); });
    } else if (output == Output::kIntegers) {
      for_rows([&](Vector sum, int64_t i)
                   HWY_ATTR { at.store(hn::BitCast(kFloats, hn::ConvertInRangeTo(kIntegers, sum)), words + i); });
    } else {
      for_rows([&](Vector sum, int64_t i)
                   HWY_ATTR { at.store(rectify(hn::MulAdd(sum, scale, bias), epilogue, i, at), words + i); });
    }
  });
  if (output == Output::kFloats) activate(words, rows * columns, epilogue);
}

}  // namespace

ByteKernels byte_kernels() { return {widen, narrow, add, finish_sums}; }

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rushlight::simd {

HWY_EXPORT(byte_kernels);

const ByteKernels& bytes() {
  static const ByteKernels kKernels = HWY_DYNAMIC_DISPATCH(byte_kernels)();
  return kKernels;
}

}  // namespace rushlight::simd
#endif
