// What the vector kernels share. Highway includes this once for each instruction set, so it has no guard.
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>

#include "kernels/simd/products.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Lanes = hn::ScalableTag<float>;
using Vector = hn::Vec<Lanes>;
inline constexpr Lanes kFloats;
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kFloats));

/// A panel of a product is so many vectors wide.
inline constexpr int kPanelVectors = HWY_REGISTERS >= 32 ? 4 : 2;

/// A tile of int16 products needs spare registers, unless one instruction both multiplies and adds.
inline constexpr int kRowsOfPairs = HWY_REGISTERS >= 32 ? 6 : 4;

using Integers = hn::Vec<hn::RebindToSigned<Lanes>>;
inline constexpr hn::RebindToSigned<Lanes> kIntegers;
inline constexpr hn::Repartition<int16_t, Lanes> kShorts;

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

/// Access to a whole vector, or to the first lanes of one.
struct Whole {
  static HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
  static HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, kFloats, to); }
  static HWY_INLINE Vector or_else(Vector value, Vector /*fill*/) { return value; }
  static constexpr size_t count = kLanes;
};
struct Part {
  HWY_INLINE Vector load(const float* from) const { return hn::LoadN(kFloats, from, count); }
  HWY_INLINE void store(Vector value, float* to) const { hn::StoreN(value, kFloats, to, count); }
  HWY_INLINE Vector or_else(Vector value, Vector fill) const {
    return hn::IfThenElse(hn::FirstN(kFloats, count), value, fill);
  }
  size_t count;
};

/// Calls `body(offset, access)` for each vector of a row.
template <class Body>
HWY_INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, Part{static_cast<size_t>(count - i)});
}

/// Calls `body(i)` for i below kCount, unrolled, so that arrays indexed by i stay in registers.
template <int kCount, class Body>
HWY_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

/// A sum for each lane of a vector of floats, in double.
class WideSums {
 public:
  HWY_INLINE WideSums() : lower_(hn::Zero(kDoubles)), upper_(hn::Zero(kDoubles)) {}

  HWY_INLINE void add(Vector x) {
    lower_ = hn::Add(lower_, hn::PromoteLowerTo(kDoubles, x));
    upper_ = hn::Add(upper_, hn::PromoteUpperTo(kDoubles, x));
  }
  HWY_INLINE double total() const { return hn::ReduceSum(kDoubles, hn::Add(lower_, upper_)); }
  HWY_INLINE void store(double* to) const {
    hn::StoreU(lower_, kDoubles, to);
    hn::StoreU(upper_, kDoubles, to + kLanes / 2);
  }
  HWY_INLINE Vector times(double factor) const {
    const auto narrowed = [&](Doubles sums) HWY_ATTR {
      return hn::DemoteTo(hn::Half<Lanes>{}, hn::Mul(sums, hn::Set(kDoubles, factor)));
    };
    return hn::Combine(kFloats, narrowed(upper_), narrowed(lower_));
  }

 private:
  static constexpr hn::Repartition<double, Lanes> kDoubles{};
  using Doubles = hn::Vec<hn::Repartition<double, Lanes>>;
  Doubles lower_;
  Doubles upper_;
};

/// NaN in `x` stays.
HWY_INLINE Vector clamp(Vector x, Vector low, Vector high) {
#if HWY_ARCH_X86  // Where either operand is NaN, these instructions give the second.
  return hn::Min(high, hn::Max(low, x));
#else
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Min(high, hn::Max(low, x)));
#endif
}

HWY_INLINE Vector leak(Vector x, Vector slope) { return hn::IfThenElse(hn::Lt(x, splat(0)), hn::Mul(x, slope), x); }

/// NaN in either stays.
HWY_INLINE Vector maximum(Vector a, Vector b) { return hn::IfThenElse(hn::Or(hn::Gt(b, a), hn::IsNaN(b)), b, a); }
HWY_INLINE Vector minimum(Vector a, Vector b) { return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a); }

inline constexpr hn::Rebind<hwy::float16_t, Lanes> kHalves;

HWY_INLINE Vector widened(hn::Vec<hn::Rebind<hwy::float16_t, Lanes>> halves) {
  const Vector x = hn::PromoteTo(kFloats, halves);
  if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) return x;
  // Where Highway has no instruction for it, infinity and NaN become finite numbers beyond the range of float16.
  return hn::Or(x, hn::IfThenElseZero(hn::Ge(hn::Abs(x), splat(0x1p16F)), splat(HUGE_VALF)));
}

template <class Access = Whole>
HWY_INLINE Vector load_halves(const void* from, Access access = {}) {
  const auto* halves = static_cast<const hwy::float16_t*>(from);
  return widened(std::is_same_v<Access, Whole> ? hn::LoadU(kHalves, halves) : hn::LoadN(kHalves, halves, access.count));
}

/// The four bytes at an address in each lane.
HWY_INLINE Integers broadcast_word(const void* from) {
  int32_t word = 0;
  hwy::CopyBytes<sizeof(word)>(from, &word);
  return hn::Set(kIntegers, word);
}

/// Adds the products of the four uint8 and the four int8 in each lane, exactly.
HWY_INLINE Integers add_byte_products(Integers unsigned_bytes, Integers signed_bytes, Integers sum) {
  return hn::SumOfMulQuadAccumulate(kIntegers, hn::BitCast(hn::Repartition<uint8_t, Lanes>{}, unsigned_bytes),
                                    hn::BitCast(hn::Repartition<int8_t, Lanes>{}, signed_bytes), sum);
}

/// Likewise for two int16 and two int16.
HWY_INLINE Integers add_pair_products(Integers a, Integers b, Integers sum) {
#if HWY_ARCH_X86  // There this is one instruction, which leaves the second sum alone.
  Integers unused = hn::Zero(kIntegers);
  return hn::ReorderWidenMulAccumulate(kIntegers, hn::BitCast(kShorts, a), hn::BitCast(kShorts, b), sum, unused);
#else
  return hn::Add(sum, hn::WidenMulPairwiseAdd(kIntegers, hn::BitCast(kShorts, a), hn::BitCast(kShorts, b)));
#endif
}

/// Gives back a sum of a loop. Without this, GCC may carry it round the loop twice, as two types of vector, and so run
/// out of registers.
HWY_INLINE Integers in_one_register(Integers sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(sum.raw));
#endif
  return sum;
}

/// The uint8 that QuantizeLinear gives, as a float. NaN gives 0.
HWY_INLINE Vector quantized(Vector x, Vector scale, Vector zero_point) {
  const Vector level = hn::Add(hn::Round(hn::Div(x, scale)), zero_point);
  return hn::Min(hn::IfThenElseZero(hn::Gt(level, splat(0)), level), splat(UINT8_MAX));
}

/// Rounds floats that count steps of a quantization to its bytes.
class ByteRounder {
 public:
  HWY_INLINE explicit ByteRounder(const Levels& to)
      : least_(splat(to.least)), most_(splat(to.most)), zero_point_(hn::Set(kIntegers, to.zero_point)) {}

  /// `steps` holds no NaN.
  template <class Access>
  HWY_INLINE void store(Vector steps, uint8_t* to, Access access) const {
    // Adding 1.5 * 2^23 rounds to the nearest whole number, ties to even, and leaves that in the lowest bits.
    const Vector rounded = hn::Add(hn::Min(hn::Max(steps, least_), most_), splat(0x1.8p23F));
    const Integers levels = hn::Add(hn::BitCast(kIntegers, rounded), zero_point_);
    constexpr hn::Rebind<uint8_t, Lanes> kBytes;
    const auto bytes = hn::TruncateTo(kBytes, hn::BitCast(hn::RebindToUnsigned<Lanes>{}, levels));
    std::is_same_v<Access, Whole> ? hn::StoreU(bytes, kBytes, to) : hn::StoreN(bytes, kBytes, to, access.count);
  }

 private:
  Vector least_;
  Vector most_;
  Integers zero_point_;
};

/// The steps of an epilogue after the bias and before the activation, for the vector at `offset` of the output.
template <class Access>
HWY_INLINE Vector rectify(Vector sum, const Epilogue& epilogue, int64_t offset, Access access) {
  if (epilogue.residual) sum = hn::Add(sum, access.load(epilogue.residual + offset));
  if (epilogue.slope != 1) sum = leak(sum, splat(epilogue.slope));
  return epilogue.clamps ? clamp(sum, splat(epilogue.low), splat(epilogue.high)) : sum;
}

HWY_INLINE void activate(float* row, int64_t count, const Epilogue& epilogue) {
  if (epilogue.activation) epilogue.activation(row, row, row, row, count);
}

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
