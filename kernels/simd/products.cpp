// The matrix product's innermost loops: a tile of sums stays in registers from the bias to the activation.
#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/products.cpp"
#include <hwy/foreach_target.h>

#include "kernels/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

constexpr int rows_of(Storage storage) {
  return storage == Storage::kPairs || storage == Storage::kSmallBytes ? kRowsOfPairs : ProductKernels::kTileRows;
}

// Rows of bytes may start at any address.
template <class Access>
HWY_INLINE Integers load_words(const uint8_t* from, Access access) {
  constexpr hn::Repartition<uint8_t, Lanes> kBytes;
  return hn::BitCast(kIntegers, std::is_same_v<Access, Whole> ? hn::LoadU(kBytes, from)
                                                              : hn::LoadN(kBytes, from, access.count * kWord));
}

// Bytes 0 and 2 of each word, and bytes 1 and 3, as int16.
HWY_INLINE Integers even_bytes(Integers words) { return hn::And(words, hn::Set(kIntegers, 0x00FF00FF)); }
HWY_INLINE Integers odd_bytes(Integers words) { return even_bytes(hn::ShiftRight<8>(words)); }

// How a tile reads each storage.
template <Storage kStorage>
struct Words {
  using Sum = Vector;
  static HWY_INLINE Vector load(const char* from) {
    if constexpr (kStorage == Storage::kHalves) return load_halves(from);
    if constexpr (kStorage == Storage::kFloats) return Whole::load(reinterpret_cast<const float*>(from));
    constexpr hn::Rebind<hwy::bfloat16_t, Lanes> kNarrow;
    return hn::PromoteTo(kFloats, hn::LoadU(kNarrow, reinterpret_cast<const hwy::bfloat16_t*>(from)));
  }
  static HWY_INLINE Vector broadcast(const char* word) { return splat(*reinterpret_cast<const float*>(word)); }
  static HWY_INLINE Sum multiply_add(Vector a, Vector b, Sum sum) { return hn::MulAdd(a, b, sum); }
};

template <>
struct Words<Storage::kBytes> {
  using Sum = Integers;
  static HWY_INLINE Sum load(const char* from) { return hn::LoadU(kIntegers, reinterpret_cast<const int32_t*>(from)); }
  static HWY_INLINE Sum broadcast(const char* word) { return broadcast_word(word); }
  static HWY_INLINE Sum multiply_add(Sum a, Sum b, Sum sum) { return add_byte_products(a, b, sum); }
};

template <>
struct Words<Storage::kPairs> : Words<Storage::kBytes> {
  static HWY_INLINE Sum multiply_add(Sum a, Sum b, Sum sum) { return add_pair_products(a, b, sum); }
};

template <>
struct Words<Storage::kSmallBytes> : Words<Storage::kBytes> {
  static HWY_INLINE Sum multiply_add(Sum a, Sum b, Sum sum) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(hn::Repartition<uint8_t, Lanes>{}, b),
                                                  hn::BitCast(hn::Repartition<int8_t, Lanes>{}, a));
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kIntegers, pairs, hn::Set(kShorts, 1)));
  }
};

HWY_INLINE const char* row_of(const PanelJob& job, int64_t row) {
  return job.a + (job.a_offsets ? job.a_offsets[row] : row * job.a_stride);
}

// A stretch of memory to load into the second-level cache, a little at each step of a tile.
struct Prefetch {
  const char* next;
  int64_t step;
};

template <Storage kStorage, int kM, int kN>
class Tile {
  using Operands = Words<kStorage>;
  using Sum = Operands::Sum;
  static constexpr bool kHasIntegers = std::is_same_v<Sum, Integers>;

 public:
  static HWY_NOINLINE HWY_FLATTEN void run(const PanelJob& job, int64_t first_row, Prefetch prefetch) {
    Tile tile(job, first_row);
    tile.start();
    prefetch.step == 0 ? tile.template accumulate<false>(prefetch) : tile.template accumulate<true>(prefetch);
    if constexpr (kHasIntegers) {
      tile.finish_integers();
    } else {
      tile.finish(tile.sums_);
    }
  }

 private:
  HWY_INLINE Tile(const PanelJob& job, int64_t first_row)
      : job_(job), first_row_(first_row), last_{static_cast<size_t>(job.columns - (kN - 1) * kLanes)} {}

  // Calls `body(m, n, access)` for each vector of the tile.
  template <class Body>
  HWY_INLINE void for_each(const Body& body) const {
    unrolled<kM>([&](int m) HWY_ATTR { unrolled<kN - 1>([&](int n) HWY_ATTR { body(m, n, Whole{}); }); });
    if (last_.count == kLanes) {
      unrolled<kM>([&](int m) HWY_ATTR { body(m, kN - 1, Whole{}); });
    } else {
      unrolled<kM>([&](int m) HWY_ATTR { body(m, kN - 1, last_); });
    }
  }

  // Integer sums start from what the zero points take away: (a - z) * (b - y) = a * b - z * (b - y) - a * y.
  HWY_INLINE void start() {
    unrolled<kN>([&](int n) HWY_ATTR {
      Sum first = hn::Zero(hn::DFromV<Sum>{});
      if constexpr (kHasIntegers) {
        const IntegerScaling& by = *job_.scaling;
        first = hn::Mul(hn::LoadU(kIntegers, by.column_sums + n * kLanes), hn::Set(kIntegers, -by.input_zero_point));
      }
      unrolled<kM>([&](int m) HWY_ATTR { sums_[m][n] = first; });
    });
    if constexpr (kStorage == Storage::kSmallBytes) add_outliers();
    if constexpr (kHasIntegers) {
      if (!job_.scaling->zero_points) return;
      unrolled<kN>([&](int n) HWY_ATTR {
        const Sum zero_points = hn::LoadU(kIntegers, job_.scaling->zero_points + n * kLanes);
        unrolled<kM>([&](int m) HWY_ATTR {
          sums_[m][n] = hn::Sub(sums_[m][n], hn::Mul(zero_points, hn::Set(kIntegers, job_.row_sums[first_row_ + m])));
        });
      });
    }
  }

  // It also takes away what the 128 in each weight is going to add.
  HWY_INLINE void add_outliers() {
    const SmallRows& rows = *job_.small_rows;
    unrolled<kM>([&](int m) HWY_ATTR {
      const Sum excess = hn::ShiftLeft<7>(hn::Set(kIntegers, rows.sums[first_row_ + m]));
      unrolled<kN>([&](int n) HWY_ATTR { sums_[m][n] = hn::Sub(sums_[m][n], excess); });
    });
    if (rows.starts[first_row_] == rows.starts[first_row_ + kM]) return;
    unrolled<kM>([&](int m) HWY_ATTR {
      for (int32_t i = rows.starts[first_row_ + m]; i < rows.starts[first_row_ + m + 1]; ++i) {
        const SmallRows::Outlier& word = rows.outliers[i];
        unrolled<kN>([&](int n) HWY_ATTR {
          const Sum weights = Operands::load(job_.b + word.depth * job_.b_stride + n * kLanes * kWord);
          sums_[m][n] = add_pair_products(hn::Set(kIntegers, word.even), even_bytes(weights), sums_[m][n]);
          sums_[m][n] = add_pair_products(hn::Set(kIntegers, word.odd), odd_bytes(weights), sums_[m][n]);
        });
      }
    });
  }

  template <bool kPrefetches>
  HWY_INLINE void accumulate(Prefetch prefetch) {
    const char* b = job_.b;
    const int64_t b_stride = job_.b_stride;
    const int64_t length = job_.depth * kWord;
    const char* rows[kM];
    unrolled<kM>([&](int m) HWY_ATTR { rows[m] = row_of(job_, first_row_ + m); });
    for (const int64_t segment : job_.segments) {
      for (int64_t k = segment; k < segment + length; k += kWord, b += b_stride) {
        Sum columns[kN];
        unrolled<kN>([&](int n) HWY_ATTR { columns[n] = Operands::load(b + n * kLanes * bytes_of(kStorage)); });
        if constexpr (kPrefetches) {
          __builtin_prefetch(prefetch.next, 0, 2);
          __builtin_prefetch(prefetch.next + 64, 0, 2);
          prefetch.next += prefetch.step;
        }
        unrolled<kM>([&](int m) HWY_ATTR {
          const auto word = Operands::broadcast(rows[m] + k);
          unrolled<kN>([&](int n) HWY_ATTR { sums_[m][n] = Operands::multiply_add(word, columns[n], sums_[m][n]); });
        });
      }
    }
  }

  HWY_INLINE void finish_integers() {
    const IntegerScaling& by = *job_.scaling;
    const int64_t stride = job_.c_stride;
    Vector y[kM][kN];
    if (job_.output == Output::kIntegers) {
      float* c = static_cast<float*>(job_.c) + first_row_ * stride;
      for_each([&](int m, int n, auto at)
                   HWY_ATTR { at.store(hn::BitCast(kFloats, sums_[m][n]), c + m * stride + n * kLanes); });
      return;
    }
    const Vector factor = splat(by.factor);
    Vector scales[kN];
    unrolled<kN>([&](int n) HWY_ATTR { scales[n] = hn::Mul(Whole::load(by.scales + n * kLanes), factor); });
    if (job_.output == Output::kFloats) {
      unrolled<kM>([&](int m) HWY_ATTR {
        unrolled<kN>([&](int n) HWY_ATTR { y[m][n] = hn::Mul(hn::ConvertTo(kFloats, sums_[m][n]), scales[n]); });
      });
      finish(y);
      return;
    }
    const Epilogue& epilogue = job_.epilogue;
    Vector biases[kN];
    unrolled<kN>([&](int n) HWY_ATTR {
      const Part at = n + 1 < kN ? Part{kLanes} : last_;
      biases[n] = epilogue.bias ? at.load(epilogue.bias + n * kLanes) : splat(0);
    });
    const ByteRounder rounder(by.levels);
    uint8_t* c = static_cast<uint8_t*>(job_.c) + first_row_ * stride;
    for_each([&](int m, int n, auto at) HWY_ATTR {
      rounder.store(hn::MulAdd(hn::ConvertTo(kFloats, sums_[m][n]), scales[n], biases[n]), c + m * stride + n * kLanes,
                    at);
    });
  }

  HWY_INLINE void finish(Vector (&y)[kM][kN]) {
    const int64_t stride = job_.c_stride;
    float* c = static_cast<float*>(job_.c) + first_row_ * stride;
    const auto each = [&](const auto& step) HWY_ATTR {
      unrolled<kM>([&](int m) HWY_ATTR { unrolled<kN>([&](int n) HWY_ATTR { y[m][n] = step(m, n); }); });
    };
    // Summing each block apart rounds less than running on from the last.
    if (!job_.is_first)
      for_each([&](int m, int n, auto at)
                   HWY_ATTR { y[m][n] = hn::Add(y[m][n], at.load(c + m * stride + n * kLanes)); });
    const Epilogue& epilogue = job_.epilogue;
    if (job_.is_last) {
      if (const float* bias = epilogue.bias)
        for_each([&](int m, int n, auto at) HWY_ATTR { y[m][n] = hn::Add(y[m][n], at.load(bias + n * kLanes)); });
      if (epilogue.residual) {
        const float* residual = epilogue.residual + first_row_ * stride;
        for_each([&](int m, int n, auto at)
                     HWY_ATTR { y[m][n] = hn::Add(y[m][n], at.load(residual + m * stride + n * kLanes)); });
      }
      if (epilogue.slope != 1) each([&](int m, int n) HWY_ATTR { return leak(y[m][n], splat(epilogue.slope)); });
      if (epilogue.clamps)
        each([&](int m, int n) HWY_ATTR { return clamp(y[m][n], splat(epilogue.low), splat(epilogue.high)); });
    }
    for_each([&](int m, int n, auto at) HWY_ATTR { at.store(y[m][n], c + m * stride + n * kLanes); });
    if (!job_.is_last || !epilogue.activation) return;
    for (int m = 0; m < kM; ++m) activate(c + m * stride, job_.columns, epilogue);
  }

  const PanelJob& job_;
  int64_t first_row_;
  Part last_;
  Sum sums_[kM][kN];
};

template <Storage kStorage>
void multiply(const PanelJob& job) {
  constexpr int kRows = rows_of(kStorage);
  static constexpr auto kTiles = []<int... kI>(std::integer_sequence<int, kI...>) {
    return std::array{&Tile<kStorage, kI % kRows + 1, kI / kRows + 1>::run...};
  }(std::make_integer_sequence<int, kRows * kPanelVectors>{});
  const auto* by_height = &kTiles[static_cast<size_t>((job.columns - 1) / kLanes * kRows)];
  if (job.rows <= kRows && !job.prefetch) {
    by_height[job.rows - 1](job, 0, {});
    return;
  }
  // Tiles of nearly equal height, as a flat one cannot hide the latency of its sums.
  const int64_t tiles = (job.rows + kRows - 1) / kRows;
  const int64_t height = job.rows / tiles;
  const int64_t steps = job.depth * std::ssize(job.segments);
  Prefetch prefetch{job.prefetch ? static_cast<const char*>(job.prefetch) : job.b + steps * job.b_stride,
                    job.prefetch_bytes == 0 ? 0 : job.prefetch_bytes / (tiles * steps) + 1};
  for (int64_t row = 0, taller = job.rows % tiles; row < job.rows; --taller) {
    const int64_t rows = height + (taller > 0 ? 1 : 0);
    by_height[rows - 1](job, row, prefetch);
    prefetch.next += steps * prefetch.step;
    row += rows;
  }
}

HWY_FLATTEN void sum_rows(int32_t* sums, const PanelJob& job) {
  const Integers ones = hn::Set(kIntegers, 0x01010101);
  for (int64_t row = 0; row < job.rows; ++row) {
    Integers sum = hn::Zero(kIntegers);
    for (const int64_t segment : job.segments) {
      const auto* words = reinterpret_cast<const uint8_t*>(row_of(job, row) + segment);
      for_vectors(job.depth, [&](int64_t i, auto at) HWY_ATTR {
        sum = hn::Add(sum, add_byte_products(load_words(words + i * kWord, at), ones, hn::Zero(kIntegers)));
      });
    }
    sums[row] = hn::ReduceSum(kIntegers, sum);
  }
}

// Notes the words of a vector that do not fit, as far as there is room, and gives the new number of outliers.
HWY_INLINE int32_t list_outliers(const SmallRows& rows, int32_t count, uint64_t lanes, const uint8_t* bytes,
                                 int64_t depth, int32_t centre) {
  const auto pair = [&](const uint8_t* first) {
    return ((first[0] - centre) & UINT16_MAX) | (first[2] - centre) << 16;
  };
  for (; lanes != 0 && count < rows.most_outliers; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    rows.outliers[count++] = {static_cast<int32_t>(depth + lane), pair(bytes + lane * kWord),
                              pair(bytes + lane * kWord + 1)};
  }
  return count;
}

HWY_FLATTEN bool centre_rows(const SmallRows& rows, int32_t centre, const PanelJob& given) {
  const PanelJob job = given;  // No store can alias a copy.
  constexpr hn::Repartition<uint8_t, Lanes> kBytes;
  constexpr hn::Repartition<uint16_t, Lanes> kPairs;
  const auto centres = hn::Set(kBytes, static_cast<uint8_t>(centre));
  const auto highest = hn::Set(kBytes, static_cast<uint8_t>(std::min(centre + INT8_MAX, UINT8_MAX)));
  const auto lowest = hn::Set(kBytes, static_cast<uint8_t>(std::max(centre + INT8_MIN, 0)));
  const int64_t padded_bytes = (job.depth + kLanes - 1) / kLanes * kLanes * kWord * std::ssize(job.segments);
  int32_t* out = rows.words;
  int32_t count = rows.starts[0] = 0;
  for (int64_t row = 0; row < job.rows; ++row) {
    auto sums = hn::Zero(hn::Repartition<uint64_t, Lanes>{});
    for (int64_t depth = 0; const int64_t segment : job.segments) {
      const auto* words = reinterpret_cast<const uint8_t*>(row_of(job, row) + segment);
      for_vectors(job.depth, [&](int64_t i, auto at) HWY_ATTR {
        const auto bytes = hn::BitCast(
            kBytes, at.or_else(hn::BitCast(kFloats, load_words(words + i * kWord, at)), hn::BitCast(kFloats, centres)));
        sums = hn::Add(sums, hn::SumsOf8(bytes));
        const auto small = hn::BitCast(hn::Repartition<int8_t, Lanes>{}, hn::Sub(bytes, centres));
        const auto pairs = hn::BitCast(kPairs, hn::Abs(hn::SatWidenMulPairwiseAdd(kShorts, hn::Set(kBytes, 1), small)));
        const auto excess = hn::Or3(hn::SaturatedSub(bytes, highest), hn::SaturatedSub(lowest, bytes),
                                    hn::BitCast(kBytes, hn::SaturatedSub(pairs, hn::Set(kPairs, -INT8_MIN))));
        const auto fits = hn::Eq(hn::BitCast(kIntegers, excess), hn::Zero(kIntegers));
        hn::StoreU(hn::IfThenElseZero(fits, hn::BitCast(kIntegers, small)), kIntegers, out + i);
        if (hn::AllTrue(kIntegers, fits)) [[likely]]
          return;
        count = list_outliers(rows, count, hn::BitsFromMask(kIntegers, hn::Not(fits)), words + i * kWord, depth + i,
                              centre);
      });
      out += job.depth;
      depth += job.depth;
    }
    if (count == rows.most_outliers) return false;
    rows.sums[row] = static_cast<int32_t>(static_cast<int64_t>(hn::ReduceSum(hn::DFromV<decltype(sums)>{}, sums)) -
                                          centre * padded_bytes);
    rows.starts[row + 1] = count;
  }
  return true;
}

HWY_FLATTEN void flip_panel(int32_t* out, const char* panel, int64_t words) {
  const Integers signs = hn::BitCast(kIntegers, hn::Set(hn::Repartition<int8_t, Lanes>{}, INT8_MIN));
  for (int64_t i = 0; i < words; i += kLanes)
    hn::StoreU(hn::Xor(Words<Storage::kBytes>::load(panel + i * kWord), signs), kIntegers, out + i);
}

HWY_FLATTEN void widen_rows(int32_t* out, int64_t distance, const PanelJob& given) {
  const PanelJob job = given;  // No store can alias a copy.
  for (int64_t row = 0; row < job.rows; ++row) {
    for (const int64_t segment : job.segments) {
      const auto* words = reinterpret_cast<const uint8_t*>(row_of(job, row) + segment);
      for_vectors(job.depth, [&](int64_t i, auto at) HWY_ATTR {
        const Integers bytes = load_words(words + i * kWord, at);
        hn::StoreU(even_bytes(bytes), kIntegers, out + i);
        hn::StoreU(odd_bytes(bytes), kIntegers, out + distance + i);
      });
      out += job.depth;
    }
  }
}

HWY_FLATTEN void widen_panel(int32_t* out, const char* panel, int64_t words) {
  for (int64_t i = 0; i < words; i += kLanes) {
    const auto pairs = hn::BitCast(kShorts, Words<Storage::kBytes>::load(panel + i * kWord));
    hn::StoreU(hn::BitCast(kIntegers, hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs))), kIntegers, out + i);
    hn::StoreU(hn::BitCast(kIntegers, hn::ShiftRight<8>(pairs)), kIntegers, out + words + i);
  }
}

}  // namespace

ProductKernels product_kernels() {
  return {kLanes,
          kPanelVectors * kLanes,
          {multiply<Storage::kFloats>, multiply<Storage::kHalves>, multiply<Storage::kBFloat16s>,
           multiply<Storage::kBytes>, multiply<Storage::kSmallBytes>, multiply<Storage::kPairs>},
          sum_rows,
          HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL,  // Older instruction sets have larger numbers.
          centre_rows,
          flip_panel,
          widen_rows,
          widen_panel};
}

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rushlight::simd {

HWY_EXPORT(product_kernels);

const ProductKernels& products() {
  static const ProductKernels kKernels = HWY_DYNAMIC_DISPATCH(product_kernels)();
  return kKernels;
}

}  // namespace rushlight::simd
#endif
