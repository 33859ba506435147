#include <cmath>
#include <vector>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rows.cpp"
#include <hwy/foreach_target.h>
// After it, like all that is compiled for each instruction set.
#include <hwy/contrib/math/math-inl.h>

#include "kernels/simd/vector-inl.h"
// After the vectors that it uses.
#include "kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

using V = Vector;

void finish(float* row, int64_t count, const Epilogue& epilogue) {
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const V sum = epilogue.bias ? hn::Add(at.load(row + i), at.load(epilogue.bias + i)) : at.load(row + i);
    at.store(rectify(sum, epilogue, i, at), row + i);
  });
  activate(row, count, epilogue);
}

// The sum of `term(offset, access)` over a row. Blocks keep the rounding of a long row small.
template <class Term>
HWY_INLINE float total(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanes;
  double result = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    V sums = splat(0);
    for_vectors(std::min(kBlock, count - first),
                [&](int64_t i, auto at) HWY_ATTR { sums = hn::Add(sums, at.or_else(term(first + i, at), splat(0))); });
    result += hn::ReduceSum(kFloats, sums);
  }
  return static_cast<float>(result);
}

float sum(const float* row, int64_t count) {
  return total(count, [&](int64_t i, auto at) HWY_ATTR { return at.load(row + i); });
}

HWY_FLATTEN float mean(const float* row, int64_t count) {
  WideSums sums;
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR { sums.add(at.load(row + i)); });
  return static_cast<float>(sums.total() / static_cast<double>(count));
}

HWY_FLATTEN void add_columns(double* sums, const float* in, int64_t rows, int64_t stride, int64_t columns) {
  constexpr int64_t kBlock = 64;  // Rows that stay in cache while their columns are visited in turn.
  for (int64_t first = 0; first < rows; first += kBlock) {
    for_vectors(columns, [&](int64_t i, auto at) HWY_ATTR {
      WideSums block;
      for (int64_t row = first; row < std::min(first + kBlock, rows); ++row) block.add(at.load(in + row * stride + i));
      double lanes[kLanes];
      block.store(lanes);
      for (size_t lane = 0; lane < at.count; ++lane) (sums + i)[lane] += lanes[lane];
    });
  }
}

HWY_FLATTEN SoftmaxDivisor softmax(float* out, const float* row, int64_t count, float scale, const float* bias,
                                   bool nan_to_zero) {
  V highest = splat(std::numeric_limits<float>::lowest());  // Finite, so that a row that is all masked sums to 0.
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const V score = hn::MulAdd(at.load(row + i), splat(scale), bias ? at.load(bias + i) : splat(0));
    at.store(score, out + i);
    highest = hn::Max(highest, at.or_else(score, highest));
  });
  highest = hn::MaxOfLanes(kFloats, highest);
  // NaN, or an infinite maximum, reaches this sum, and through it the whole row.
  const float divisor = total(count, [&](int64_t i, auto at) HWY_ATTR {
    const V power = exp(hn::Sub(at.load(out + i), highest));
    at.store(power, out + i);
    return power;
  });
  if (nan_to_zero && !(divisor > 0)) {
    std::fill_n(out, count, 0.0F);
  } else {
    const V factor = splat(1 / divisor);
    for_vectors(count, [&](int64_t i, auto at) HWY_ATTR { at.store(hn::Mul(at.load(out + i), factor), out + i); });
  }
  return {hn::GetLane(highest), divisor};
}

// The 1 that the largest element contributes is kept out of the sum, where it would round away the small terms.
HWY_FLATTEN void log_softmax(float* out, const float* row, int64_t count) {
  V highest = splat(-HUGE_VALF);
  for_vectors(count,
              [&](int64_t i, auto at) HWY_ATTR { highest = hn::Max(highest, at.or_else(at.load(row + i), highest)); });
  highest = hn::MaxOfLanes(kFloats, highest);
  V largest = splat(0);  // How many there are, in each lane.
  const float others = total(count, [&](int64_t i, auto at) HWY_ATTR {
    const V shifted = hn::Sub(at.load(row + i), highest);
    const auto is_largest = hn::Eq(at.or_else(shifted, splat(-1)), splat(0));
    largest = hn::Add(largest, truth(is_largest));
    return hn::IfThenZeroElse(is_largest, exp(shifted));
  });
  const V logarithm = splat(std::log1p(others + (hn::ReduceSum(kFloats, largest) - 1)));
  for_vectors(count, [&](int64_t i, auto at)
                         HWY_ATTR { at.store(hn::Sub(hn::Sub(at.load(row + i), highest), logarithm), out + i); });
}

HWY_FLATTEN void normalize(float* out, const float* row, int64_t count, bool centred, float epsilon, const float* scale,
                           const float* bias) {
  const V centre = splat(centred ? mean(row, count) : 0);
  const float squares = total(count, [&](int64_t i, auto at) HWY_ATTR {
    const V deviation = hn::Sub(at.load(row + i), centre);
    return hn::Mul(deviation, deviation);
  });
  const V factor = splat(1 / std::sqrt(squares / static_cast<float>(count) + epsilon));
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    V y = hn::Mul(hn::Sub(at.load(row + i), centre), factor);
    if (scale) y = hn::Mul(y, at.load(scale + i));
    at.store(bias ? hn::Add(y, at.load(bias + i)) : y, out + i);
  });
}

HWY_FLATTEN void normalize_columns(float* out, const float* in, int64_t rows, int64_t stride, int64_t columns,
                                   bool centred, float epsilon, const float* scale, const float* bias) {
  std::vector<double> sums(static_cast<size_t>(columns));
  if (centred) add_columns(sums.data(), in, rows, stride, columns);
  std::vector<float> means;
  for (const double column : sums) means.push_back(static_cast<float>(column / static_cast<double>(rows)));
  constexpr int64_t kBlock = 128;  // Rows that are summed apart, which keeps the rounding small.
  std::vector<float> factors(means.size());
  for (int64_t first = 0; first < rows; first += kBlock) {
    for_vectors(columns, [&](int64_t i, auto at) HWY_ATTR {
      V squares = splat(0);
      for (int64_t row = first; row < std::min(first + kBlock, rows); ++row) {
        const V deviation = hn::Sub(at.load(in + row * stride + i), at.load(means.data() + i));
        squares = hn::MulAdd(deviation, deviation, squares);
      }
      at.store(hn::Add(at.load(factors.data() + i), squares), factors.data() + i);
    });
  }
  for (float& factor : factors) factor = 1 / std::sqrt(factor / static_cast<float>(rows) + epsilon);
  for (int64_t row = 0; row < rows; ++row, in += stride, out += stride) {
    for_vectors(columns, [&](int64_t i, auto at) HWY_ATTR {
      V y = hn::Mul(hn::Sub(at.load(in + i), at.load(means.data() + i)), at.load(factors.data() + i));
      if (scale) y = hn::Mul(y, at.load(scale + i));
      at.store(bias ? hn::Add(y, at.load(bias + i)) : y, out + i);
    });
  }
}

void blend(float* out, const float* in, int64_t count, const int64_t* rows, const float* weights, int64_t taps,
           int64_t tap_stride) {
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const V first = at.load(in + rows[0] * count + i);
    V sum = hn::Mul(first, splat(weights[0]));
    auto is_flat = hn::Eq(first, first);
    for (int64_t tap = tap_stride; tap < taps * tap_stride; tap += tap_stride) {
      const V value = at.load(in + rows[tap] * count + i);
      sum = hn::MulAdd(value, splat(weights[tap]), sum);
      is_flat = hn::And(is_flat, hn::Eq(value, first));
    }
    at.store(hn::IfThenElse(is_flat, first, sum), out + i);
  });
}

HWY_INLINE void transpose_four(float* out, int64_t out_stride, const float* in, int64_t in_stride) {
  constexpr hn::FixedTag<float, 4> kFour;
  const auto row = [&](int i) HWY_ATTR { return hn::LoadU(kFour, in + i * in_stride); };
  const auto store_pair = [&](int first, auto even, auto odd) HWY_ATTR {
    hn::StoreU(hn::InterleaveLower(kFour, even, odd), kFour, out + first * out_stride);
    hn::StoreU(hn::InterleaveUpper(kFour, even, odd), kFour, out + (first + 1) * out_stride);
  };
  const auto a = row(0);
  const auto b = row(1);
  const auto c = row(2);
  const auto d = row(3);
  store_pair(0, hn::InterleaveLower(kFour, a, c), hn::InterleaveLower(kFour, b, d));
  store_pair(2, hn::InterleaveUpper(kFour, a, c), hn::InterleaveUpper(kFour, b, d));
}

void transpose(float* out, int64_t out_stride, const float* in, int64_t in_stride, int64_t rows, int64_t columns) {
  constexpr int64_t kLine = 16;  // Each cache line of the input is read once.
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t first = 0; first < whole_columns; first += kLine) {
    for (int64_t row = 0; row < whole_rows; row += 4) {
      for (int64_t column = first; column < std::min(first + kLine, whole_columns); column += 4)
        transpose_four(out + column * out_stride + row, out_stride, in + row * in_stride + column, in_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      out[column * out_stride + row] = in[row * in_stride + column];
  }
}

// The sum of a vector's blocks of four lanes.
template <class Tag>
HWY_INLINE auto sum_of_blocks(Tag /*tag*/, hn::Vec<Tag> x) {
  if constexpr (hn::MaxLanes(Tag{}) == 4) {
    return x;
  } else {
    constexpr hn::Half<Tag> kHalf;
    return sum_of_blocks(kHalf, hn::Add(hn::LowerHalf(kHalf, x), hn::UpperHalf(kHalf, x)));
  }
}

// Four others at a time, whose lanes are then summed together.
template <int kRows>
HWY_FLATTEN void dot_rows(float* out, int64_t out_stride, const Strided& rows, const Strided& others, int64_t length) {
  const auto folded = [](V a, V b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
  };
  for (int64_t first = 0; first < others.count; first += 4) {
    const float* four[4];
    V sums[kRows][4];
    unrolled<4>([&](int n) HWY_ATTR {
      four[n] = others.data + std::min(first + n, others.count - 1) * others.stride;
      unrolled<kRows>([&](int m) HWY_ATTR { sums[m][n] = splat(0); });
    });
    for_vectors(length, [&](int64_t i, auto at) HWY_ATTR {
      V parts[kRows];
      unrolled<kRows>([&](int m) HWY_ATTR { parts[m] = at.load(rows.data + m * rows.stride + i); });
      unrolled<4>([&](int n) HWY_ATTR {
        const V other = at.load(four[n] + i);
        unrolled<kRows>([&](int m) HWY_ATTR { sums[m][n] = hn::MulAdd(parts[m], other, sums[m][n]); });
      });
    });
    unrolled<kRows>([&](int m) HWY_ATTR {
      constexpr hn::FixedTag<float, 4> kFour;
      const auto results =
          sum_of_blocks(kFloats, folded(folded(sums[m][0], sums[m][2]), folded(sums[m][1], sums[m][3])));
      float* to = out + m * out_stride + first;
      first + 4 <= others.count ? hn::StoreU(results, kFour, to)
                                : hn::StoreN(results, kFour, to, static_cast<size_t>(others.count - first));
    });
  }
}

void dots(float* out, int64_t out_stride, Strided rows, Strided others, int64_t length) {
  static constexpr std::array kByRows{dot_rows<1>, dot_rows<2>, dot_rows<3>};
  for (int64_t row = 0; row < rows.count; row += std::ssize(kByRows)) {
    const int64_t count = std::min(rows.count - row, std::ssize(kByRows));
    kByRows[static_cast<size_t>(count - 1)](out + row * out_stride, out_stride,
                                            {rows.data + row * rows.stride, count, rows.stride}, others, length);
  }
}

std::pair<float, float> range(const float* row, int64_t count) {
  V lowest = splat(HUGE_VALF);
  V highest = splat(-HUGE_VALF);
  auto any_nan = hn::MaskFalse(kFloats);
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const V x = at.or_else(at.load(row + i), splat(row[0]));
    lowest = hn::Min(lowest, x);
    highest = hn::Max(highest, x);
    any_nan = hn::Or(any_nan, hn::IsNaN(x));
  });
  if (!hn::AllFalse(kFloats, any_nan)) return {NAN, NAN};
  return {hn::ReduceMin(kFloats, lowest), hn::ReduceMax(kFloats, highest)};
}

HWY_FLATTEN void quantize(uint8_t* out, const float* row, int64_t count, float scale, float zero_point) {
  const ByteRounder rounder(Levels{});
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    rounder.store(quantized(at.load(row + i), splat(scale), splat(zero_point)), out + i, at);
  });
}

HWY_FLATTEN void widen_halves(float* out, const void* halves, int64_t count) {
  const auto* in = static_cast<const hwy::float16_t*>(halves);
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR { at.store(load_halves(in + i, at), out + i); });
}

HWY_FLATTEN void round_to_halves(void* halves, const float* row, int64_t count) {
  auto* out = static_cast<hwy::float16_t*>(halves);
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const auto rounded = hn::DemoteTo(kHalves, at.load(row + i));
    at.count == kLanes ? hn::StoreU(rounded, kHalves, out + i) : hn::StoreN(rounded, kHalves, out + i, at.count);
  });
}

HWY_FLATTEN void lstm_step(float* hidden, float* cell, const float* gates, int64_t count) {
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    const V added = hn::Mul(sigmoid(at.load(gates + i)), tanh(at.load(gates + 3 * count + i)));
    at.store(hn::MulAdd(sigmoid(at.load(gates + 2 * count + i)), at.load(cell + i), added), cell + i);
  });
  for_vectors(count, [&](int64_t i, auto at) HWY_ATTR {
    at.store(hn::Mul(sigmoid(at.load(gates + count + i)), tanh(at.load(cell + i))), hidden + i);
  });
}

}  // namespace

RowKernels row_kernels() {
  return {finish, softmax, log_softmax, normalize, normalize_columns, blend,        transpose,       dots,
          sum,    mean,    add_columns, range,     quantize,          widen_halves, round_to_halves, lstm_step};
}

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rushlight::simd {

HWY_EXPORT(row_kernels);

const RowKernels& rows() {
  static const RowKernels kKernels = HWY_DYNAMIC_DISPATCH(row_kernels)();
  return kKernels;
}

}  // namespace rushlight::simd
#endif
