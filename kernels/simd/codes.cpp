#include "kernels/simd/codes.h"

#include <utility>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/codes.cpp"
#include <hwy/foreach_target.h>

#include "kernels/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

// Reads a strip from its start.
class Reader {
 public:
  HWY_INLINE explicit Reader(const Strip& strip) : format_(strip.format), next_(strip.data) {}

  HWY_INLINE Vector scales() {
    const char* from = take(format_.scale_bytes());
    return format_.has_half_scales ? load_halves(from) : Whole::load(reinterpret_cast<const float*>(from));
  }

  HWY_INLINE Vector zero_points() {
    const char* from = take(format_.zero_point_bytes());
    if (format_.zero_points == CodeFormat::ZeroPoints::kMiddle)
      return splat(static_cast<float>(1 << (format_.bits - 1)));
    if (format_.zero_points == CodeFormat::ZeroPoints::kFloats)
      return Whole::load(reinterpret_cast<const float*>(from));
    const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Lanes>{}, reinterpret_cast<const uint8_t*>(from));
    return hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, bytes));
  }

  HWY_INLINE Integers words() {
    // The processor's own prefetching starts too slowly for matrices of a few hundred KB.
    constexpr int64_t kPrefetchDistance = 4096;
    __builtin_prefetch(next_ + kPrefetchDistance);
    return hn::LoadU(kIntegers, reinterpret_cast<const int32_t*>(take(kWord)));
  }

 private:
  HWY_INLINE const char* take(int64_t bytes_of_a_column) {
    return std::exchange(next_, next_ + bytes_of_a_column * kLanes);
  }

  const CodeFormat format_;
  const char* next_;
};

// A code is made a float where it lies in the word: it becomes part of the mantissa of the power of two in which its
// lowest bit counts 1. With ones in the upper half of the word, one mask selects both the code and that exponent.
// Subtracting the power and the zero point is exact.
template <int kBits, int kM, bool kHasZeroPoints>
HWY_FLATTEN void multiply_rows(float* c, int64_t c_stride, int64_t columns, const float* a, int64_t a_stride,
                               const Strip& strip) {
  constexpr int kPlaces = 16 / kBits;       // In each half of a word.
  constexpr int kChains = kM == 1 ? 4 : 2;  // Sums for each row, so that one addition need not wait for another.
  const auto power = [](int place) HWY_ATTR { return splat(static_cast<float>(1 << (23 - kBits * place))); };
  const Integers upper_half = hn::Set(kIntegers, ~UINT16_MAX);
  Reader reader(strip);
  Vector totals[kM];
  unrolled<kM>([&](int m) HWY_ATTR { totals[m] = splat(0); });
  for (int64_t block = 0, block_size = strip.format.block_size; block < strip.blocks; ++block) {
    const Vector scales = reader.scales();
    const Vector zero_points = kHasZeroPoints ? reader.zero_points() : splat(1 << (kBits - 1));
    Vector offsets[kPlaces];
    unrolled<kPlaces>([&](int place) HWY_ATTR { offsets[place] = hn::Add(power(place), zero_points); });
    Vector sums[kM][kChains];
    unrolled<kM * kChains>([&](int i) HWY_ATTR { sums[i / kChains][i % kChains] = splat(0); });
    const float* end = a + block_size;
    do {
      const Integers word = reader.words();
      const Integers halves[2] = {hn::Or(word, upper_half), hn::Or(hn::ShiftRight<16>(word), upper_half)};
      unrolled<2 * kPlaces>([&](int k) HWY_ATTR {
        const Integers code = hn::Set(kIntegers, ((1 << kBits) - 1) << (kBits * (k / 2)));
        const Integers placed = hn::And(halves[k % 2], hn::Or(hn::BitCast(kIntegers, power(k / 2)), code));
        const Vector weights = hn::Sub(hn::BitCast(kFloats, placed), offsets[k / 2]);
        unrolled<kM>([&](int m) HWY_ATTR {
          sums[m][k % kChains] = hn::MulAdd(splat(a[m * a_stride + k]), weights, sums[m][k % kChains]);
        });
      });
      a += 2 * kPlaces;
    } while (a != end);
    unrolled<kM>([&](int m) HWY_ATTR {
      unrolled<kChains - 1>([&](int i) HWY_ATTR { sums[m][0] = hn::Add(sums[m][0], sums[m][i + 1]); });
      totals[m] = hn::MulAdd(sums[m][0], scales, totals[m]);
    });
  }
  unrolled<kM>([&](int m) HWY_ATTR {
    for_vectors(columns, [&](int64_t /*first*/, auto at) HWY_ATTR { at.store(totals[m], c + m * c_stride); });
  });
}

void multiply(float* c, int64_t c_stride, int64_t columns, const float* a, int64_t a_stride, int64_t rows,
              const Strip& strip) {
  constexpr int kRows = CodeKernels::kMostRows;
  static constexpr auto kKernels = []<int... kI>(std::integer_sequence<int, kI...>) {
    return std::array{&multiply_rows<(2 << (kI / 2 / kRows)), kI / 2 % kRows + 1, kI % 2 == 1>...};
  }(std::make_integer_sequence<int, 3 * kRows * 2>{});
  const bool has_zero_points = strip.format.zero_points != CodeFormat::ZeroPoints::kMiddle;
  kKernels[static_cast<size_t>((strip.format.bits / 4 * kRows + rows - 1) * 2 + (has_zero_points ? 1 : 0))](
      c, c_stride, columns, a, a_stride, strip);
}

// Calls `body(pairs)` for each two depths of a block, with one code in each half of a lane.
template <class Body>
HWY_INLINE void for_pairs(Reader& reader, const CodeFormat& format, const Body& body) {
  const auto bits = static_cast<int>(format.bits);
  const Integers mask = hn::Set(kIntegers, ((1 << bits) - 1) * 0x10001);
  for (int64_t word = 0, words = format.words(); word < words; ++word) {
    const Integers all = reader.words();
    for (int shift = 0; shift < 16; shift += bits) body(hn::And(hn::ShiftRightSame(all, shift), mask));
  }
}

HWY_FLATTEN void expand(float* out, const Strip& strip) {
  Reader reader(strip);
  for (int64_t block = 0; block < strip.blocks; ++block) {
    const Vector scales = reader.scales();
    const Vector zero_points = reader.zero_points();
    const auto put = [&](Integers codes) HWY_ATTR {
      Whole::store(hn::Mul(hn::Sub(hn::ConvertTo(kFloats, codes), zero_points), scales),
                   std::exchange(out, out + kPanelWidth));
    };
    for_pairs(reader, strip.format, [&](Integers pairs) HWY_ATTR {
      put(hn::And(pairs, hn::Set(kIntegers, UINT16_MAX)));
      put(hn::ShiftRight<16>(pairs));
    });
  }
}

HWY_FLATTEN void expand_pairs(int32_t* out, float* scales, const Strip& strip) {
  Reader reader(strip);
  for (int64_t block = 0; block < strip.blocks; ++block) {
    Whole::store(reader.scales(), scales + block * kPanelWidth);
    const Integers once = hn::ConvertInRangeTo(kIntegers, reader.zero_points());
    const auto zero_points = hn::BitCast(kShorts, hn::Or(once, hn::ShiftLeft<16>(once)));
    for_pairs(reader, strip.format, [&](Integers pairs) HWY_ATTR {
      const auto centred = hn::Sub(hn::BitCast(kShorts, pairs), zero_points);
      hn::StoreU(hn::BitCast(kIntegers, centred), kIntegers, std::exchange(out, out + kPanelWidth));
    });
  }
}

HWY_FLATTEN bool round_blocks(int16_t* out, RoundedBlock* rounded, const float* row, int64_t blocks,
                              int64_t block_size) {
  // Below this, the reciprocal of a block's scale could overflow.
  constexpr float kLeastMagnitude = 1e-30F;
  constexpr hn::Rebind<int16_t, Lanes> kRounded;
  Vector zero_if_finite = splat(0);
  for (int64_t block = 0; block < blocks; ++block, row += block_size, out += block_size) {
    Vector magnitudes = splat(0);
    for (int64_t i = 0; i < block_size; i += kLanes) {
      magnitudes = hn::Max(magnitudes, hn::Abs(Whole::load(row + i)));
      zero_if_finite = hn::Or(zero_if_finite, hn::Mul(Whole::load(row + i), splat(0)));
    }
    const float largest = hn::ReduceMax(kFloats, magnitudes);
    if (largest > 0 && largest < kLeastMagnitude) return false;
    const Vector factor = splat(largest == 0 ? 0 : INT16_MAX / largest);
    Integers sums = hn::Zero(kIntegers);
    for (int64_t i = 0; i < block_size; i += kLanes) {
      const Integers levels = hn::NearestInt(hn::Mul(Whole::load(row + i), factor));
      hn::StoreU(hn::DemoteTo(kRounded, levels), kRounded, out + i);
      sums = hn::Add(sums, levels);
    }
    rounded[block] = {largest / INT16_MAX, hn::ReduceSum(kIntegers, sums)};
  }
  return hn::AllFalse(kFloats, hn::IsNaN(zero_if_finite));
}

// The integer sums of a block fill the registers, so the real ones stay in memory.
template <int kM>
HWY_FLATTEN void multiply_pair_tile(const PairJob& job, int64_t first_row) {
  HWY_ALIGN float totals[kM][kPanelWidth] = {};
  const int16_t* a = job.a + first_row * job.a_stride;
  const int32_t* b = job.b;
  for (int64_t block = 0; block < job.blocks; ++block) {
    Integers sums[kM][kPanelVectors];
    unrolled<kM>([&](int m)
                     HWY_ATTR { unrolled<kPanelVectors>([&](int n) HWY_ATTR { sums[m][n] = hn::Zero(kIntegers); }); });
    const int16_t* end = a + job.block_size;
    do {
      Integers columns[kPanelVectors];
      unrolled<kPanelVectors>([&](int n) HWY_ATTR { columns[n] = hn::LoadU(kIntegers, b + n * kLanes); });
      unrolled<kM>([&](int m) HWY_ATTR {
        const Integers pair = broadcast_word(a + m * job.a_stride);
        unrolled<kPanelVectors>(
            [&](int n) HWY_ATTR { sums[m][n] = in_one_register(add_pair_products(pair, columns[n], sums[m][n])); });
      });
      a += 2;
      b += kPanelWidth;
    } while (a != end);
    unrolled<kM>([&](int m) HWY_ATTR {
      const Vector row_scale = splat(job.a_blocks[(first_row + m) * job.a_block_stride + block].scale);
      unrolled<kPanelVectors>([&](int n) HWY_ATTR {
        float* total = totals[m] + n * kLanes;
        const Vector scale = hn::Mul(row_scale, Whole::load(job.b_scales + block * kPanelWidth + n * kLanes));
        Whole::store(hn::MulAdd(hn::ConvertTo(kFloats, sums[m][n]), scale, Whole::load(total)), total);
      });
    });
  }
  for (int m = 0; m < kM; ++m) {
    float* c = job.c + (first_row + m) * job.c_stride;
    for_vectors(job.columns, [&](int64_t i, auto at) HWY_ATTR {
      at.store(job.is_first ? at.load(totals[m] + i) : hn::Add(at.load(totals[m] + i), at.load(c + i)), c + i);
    });
  }
}

void multiply_pairs(const PairJob& job) {
  constexpr int kRows = kRowsOfPairs;
  static constexpr auto kTiles = []<int... kI>(std::integer_sequence<int, kI...>) {
    return std::array{&multiply_pair_tile<kI + 1>...};
  }(std::make_integer_sequence<int, kRows>{});
  const int64_t tiles = (job.rows + kRows - 1) / kRows;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first = tile * job.rows / tiles;
    kTiles[static_cast<size_t>((tile + 1) * job.rows / tiles - first - 1)](job, first);
  }
}

// Integers are exact, so the zero point can be taken away afterwards, for a whole block at once.
template <int kBits>
HWY_FLATTEN void multiply_rounded_row(float* c, int64_t columns, const int16_t* a, const RoundedBlock* rounded,
                                      const Strip& strip) {
  constexpr int kPairs = 16 / kBits;  // In a word.
  const Integers mask = hn::Set(kIntegers, ((1 << kBits) - 1) * 0x10001);
  const bool has_zero_points = strip.format.zero_points != CodeFormat::ZeroPoints::kMiddle;
  Reader reader(strip);
  Vector total = splat(0);
  for (int64_t block = 0, block_size = strip.format.block_size; block < strip.blocks; ++block) {
    const Vector scales = hn::Mul(reader.scales(), splat(rounded[block].scale));
    const Integers sum = hn::Set(kIntegers, rounded[block].sum);
    const Integers excess = has_zero_points ? hn::Mul(hn::ConvertInRangeTo(kIntegers, reader.zero_points()), sum)
                                            : hn::ShiftLeft<kBits - 1>(sum);
    Integers sums[2] = {hn::Neg(excess), hn::Zero(kIntegers)};
    const int16_t* end = a + block_size;
    do {
      const Integers word = reader.words();
      unrolled<kPairs>([&](int k) HWY_ATTR {
        sums[k % 2] = add_pair_products(broadcast_word(a + 2 * k), hn::And(hn::ShiftRightSame(word, k * kBits), mask),
                                        sums[k % 2]);
      });
      a += 2 * kPairs;
    } while (a != end);
    total = hn::MulAdd(hn::ConvertTo(kFloats, hn::Add(sums[0], sums[1])), scales, total);
  }
  for_vectors(columns, [&](int64_t /*first*/, auto at) HWY_ATTR { at.store(total, c); });
}

void multiply_rounded(float* c, int64_t columns, const int16_t* a, const RoundedBlock* rounded, const Strip& strip) {
  static constexpr std::array kByBits{multiply_rounded_row<2>, multiply_rounded_row<4>, multiply_rounded_row<8>};
  kByBits[static_cast<size_t>(strip.format.bits / 4)](c, columns, a, rounded, strip);
}

}  // namespace

CodeKernels code_kernels() { return {multiply, expand, expand_pairs, round_blocks, multiply_pairs, multiply_rounded}; }

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rushlight::simd {

HWY_EXPORT(code_kernels);

const CodeKernels& codes() {
  static const CodeKernels kKernels = HWY_DYNAMIC_DISPATCH(code_kernels)();
  return kKernels;
}

}  // namespace rushlight::simd
#endif
