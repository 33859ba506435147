// The matrix product's innermost loops: a tile of sums stays in registers from the bias to the activation.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/products.cpp"
#include <hwy/foreach_target.h>

#include "kernels/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

constexpr int kRows = ProductKernels::kTileRows;
constexpr int kVectors = HWY_REGISTERS >= 32 ? 4 : 2;
constexpr int64_t kWord = 4;

using Integers = hn::RebindToSigned<Lanes>;
constexpr Integers kIntegers;

struct FloatWords {
  using Sum = Vector;
  static HWY_INLINE Vector load(const char* words) { return Whole::load(reinterpret_cast<const float*>(words)); }
  static HWY_INLINE Vector broadcast(const char* word) { return splat(*reinterpret_cast<const float*>(word)); }
  static HWY_INLINE Sum multiply_add(Vector a, Vector b, Sum sum) { return hn::MulAdd(a, b, sum); }
  static HWY_INLINE Vector to_real(Sum sum, const PanelJob& /*job*/, int64_t /*row*/, int64_t /*column*/) {
    return sum;
  }
};

struct IntegerWords {
  using Sum = hn::Vec<Integers>;
  static HWY_INLINE Sum load(const char* words) {
    return hn::LoadU(kIntegers, reinterpret_cast<const int32_t*>(words));
  }
  static HWY_INLINE Sum broadcast(const char* word) {
    int32_t four = 0;
    std::memcpy(&four, word, kWord);
    return hn::Set(kIntegers, four);
  }
  static HWY_INLINE Sum multiply_add(Sum a, Sum b, Sum sum) {
    return hn::SumOfMulQuadAccumulate(kIntegers, hn::BitCast(hn::Repartition<uint8_t, Lanes>{}, a),
                                      hn::BitCast(hn::Repartition<int8_t, Lanes>{}, b), sum);
  }

  static HWY_INLINE Vector to_real(Sum sum, const PanelJob& job, int64_t row, int64_t column) {
    const Dequantization& by = job.dequantization;
    sum = hn::Sub(sum, hn::LoadU(kIntegers, by.offsets + column));
    if (by.zero_points)
      sum = hn::Sub(sum, hn::Mul(hn::LoadU(kIntegers, by.zero_points + column), hn::Set(kIntegers, by.row_sums[row])));
    return hn::Mul(hn::ConvertTo(kFloats, sum), Whole::load(by.scales + column));
  }
};

// A stretch of memory to load into the second-level cache, a little at each step of a tile.
struct Prefetch {
  const char* next;
  int64_t step;
};

template <class Words, int kM, int kN>
class Tile {
 public:
  static HWY_NOINLINE HWY_FLATTEN void run(const PanelJob& job, int64_t first_row, Prefetch prefetch) {
    Tile tile(job, first_row);
    tile.start();
    prefetch.step == 0 ? tile.template accumulate<false>(prefetch) : tile.template accumulate<true>(prefetch);
    tile.finish();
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

  HWY_INLINE void start() {
    unrolled<kM>([&](int m) HWY_ATTR {
      unrolled<kN>([&](int n) HWY_ATTR { sums_[m][n] = hn::Zero(hn::DFromV<typename Words::Sum>{}); });
    });
  }

  template <bool kPrefetches>
  HWY_INLINE void accumulate(Prefetch prefetch) {
    const char* b = job_.b;
    const int64_t b_stride = job_.b_stride;
    const int64_t length = job_.depth * kWord;
    const char* rows[kM];
    unrolled<kM>([&](int m) HWY_ATTR {
      rows[m] = job_.a + (job_.a_offsets ? job_.a_offsets[first_row_ + m] : (first_row_ + m) * job_.a_stride);
    });
    for (const int64_t segment : job_.segments) {
      for (int64_t k = segment; k < segment + length; k += kWord, b += b_stride) {
        typename Words::Sum columns[kN];
        unrolled<kN>([&](int n) HWY_ATTR { columns[n] = Words::load(b + n * kLanes * kWord); });
        if constexpr (kPrefetches) {
          __builtin_prefetch(prefetch.next, 0, 2);
          __builtin_prefetch(prefetch.next + 64, 0, 2);
          prefetch.next += prefetch.step;
        }
        unrolled<kM>([&](int m) HWY_ATTR {
          const auto word = Words::broadcast(rows[m] + k);
          unrolled<kN>([&](int n) HWY_ATTR { sums_[m][n] = Words::multiply_add(word, columns[n], sums_[m][n]); });
        });
      }
    }
  }

  HWY_INLINE void finish() {
    Vector y[kM][kN];
    const int64_t stride = job_.c_stride;
    float* c = job_.c + first_row_ * stride;
    const auto each = [&](const auto& step) HWY_ATTR {
      unrolled<kM>([&](int m) HWY_ATTR { unrolled<kN>([&](int n) HWY_ATTR { y[m][n] = step(m, n); }); });
    };
    each([&](int m, int n) HWY_ATTR { return Words::to_real(sums_[m][n], job_, first_row_ + m, n * kLanes); });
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
  typename Words::Sum sums_[kM][kN];
};

template <class Words>
void multiply(const PanelJob& job) {
  static constexpr auto kTiles = []<int... kI>(std::integer_sequence<int, kI...>) {
    return std::array{&Tile<Words, kI % kRows + 1, kI / kRows + 1>::run...};
  }(std::make_integer_sequence<int, kRows * kVectors>{});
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

}  // namespace

ProductKernels product_kernels() { return {kLanes, kVectors * kLanes, multiply<FloatWords>, multiply<IntegerWords>}; }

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
