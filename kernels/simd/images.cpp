// Kernels on channels-last images, with the channels in the vector lanes.
#include <algorithm>
#include <cmath>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/images.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "kernels/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rushlight::simd::HWY_NAMESPACE {
namespace {

constexpr int kPixels = StencilRow::kPixels;

// A width of 0 stands for any window. With a known one, neighbouring outputs share their loads.
template <bool kMax, int kWidth, int kStride>
HWY_FLATTEN void slide(const StencilRow& given) {
  const StencilRow row = given;  // No store can alias a copy.
  const int64_t width = kWidth == 0 ? row.kernel_width : kWidth;
  const int64_t stride = kWidth == 0 ? row.stride : kStride;
  for (int64_t x = 0; x < row.out_width; x += kPixels) {
    for_vectors(row.channels, [&](int64_t c, auto at) HWY_ATTR {
      Vector sums[kPixels];
      const Vector first = kMax ? splat(-HUGE_VALF) : (row.epilogue.bias ? at.load(row.epilogue.bias + c) : splat(0));
      unrolled<kPixels>([&](int i) HWY_ATTR { sums[i] = first; });
      for (int64_t y = 0; y < row.kernel_height; ++y) {
        const float* const* pixels = row.pixels + y * row.table_width + x * stride;
        const auto add_tap = [&](int64_t tap, int64_t offset) HWY_ATTR {
          const Vector weight = kMax ? splat(0) : at.load(row.weights + (y * width + tap) * row.channels + c);
          unrolled<kPixels>([&](int i) HWY_ATTR {
            const Vector pixel = at.load(pixels[i * stride + offset] + c);
            sums[i] = kMax ? maximum(sums[i], pixel) : hn::MulAdd(pixel, weight, sums[i]);
          });
        };
        unrolled<kWidth>([&](int tap) HWY_ATTR { add_tap(tap, tap); });
        for (int64_t tap = kWidth; tap < width; ++tap) add_tap(tap, tap * row.dilation);
      }
      unrolled<kPixels>([&](int i) HWY_ATTR {
        const int64_t offset = (x + i) * row.channels + c;
        if (x + i < row.out_width) at.store(rectify(sums[i], row.epilogue, offset, at), row.out + offset);
      });
    });
  }
  activate(row.out, row.out_width * row.channels, row.epilogue);
}

void depthwise(const StencilRow& row) {
  const auto is = [&](int64_t width, int64_t stride) {
    return row.kernel_width == width && row.stride == stride && row.dilation == 1;
  };
  auto* kernel = slide<false, 0, 0>;
  if (is(3, 1)) kernel = slide<false, 3, 1>;
  if (is(3, 2)) kernel = slide<false, 3, 2>;
  if (is(5, 1)) kernel = slide<false, 5, 1>;
  if (is(7, 1)) kernel = slide<false, 7, 1>;
  kernel(row);
}

HWY_FLATTEN void average_pool(const StencilRow& given) {
  const StencilRow row = given;
  const double factor = 1.0 / *row.weights;  // Its error is far below a float's.
  for (int64_t x = 0; x < row.out_width; ++x) {
    for_vectors(row.channels, [&](int64_t c, auto at) HWY_ATTR {
      WideSums sums;
      for (int64_t y = 0; y < row.kernel_height; ++y) {
        const float* const* pixels = row.pixels + y * row.table_width + x * row.stride;
        for (int64_t tap = 0; tap < row.kernel_width; ++tap) sums.add(at.load(pixels[tap * row.dilation] + c));
      }
      at.store(sums.times(factor), row.out + x * row.channels + c);
    });
  }
}

// Winograd's F(4x4, 3x3) interpolates at 0, infinity and these two with their negatives, which round
// less than the usual 1 and 2.
constexpr float kNear = 0.625F;
constexpr float kFar = 1.5F;

// Three taps as a polynomial at one of the six points.
template <class Get>
HWY_INLINE Vector at_point(int point, const Get& get) {
  if (point == 0 || point == 5) return get(point == 0 ? 0 : 2);
  const float distance = point <= 2 ? kNear : kFar;
  const Vector even = hn::MulAdd(splat(distance * distance), get(2), get(0));
  return point % 2 == 1 ? hn::MulAdd(splat(distance), get(1), even) : hn::NegMulAdd(splat(distance), get(1), even);
}

// What interpolation multiplies the value at a point by.
constexpr double factor_at(int point) {
  const double own = point <= 2 ? kNear * kNear : kFar * kFar;
  const double other = point <= 2 ? kFar * kFar : kNear * kNear;
  if (point == 0) return 1 / (own * other);
  return point == 5 ? 1 : 1 / (2 * own * (own - other));
}

template <int kFirstRow>
HWY_FLATTEN void transform_taps(float* out, int64_t plane_stride, const float* taps, int64_t tap_stride,
                                int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Vector given[3][3];
    unrolled<9>([&](int tap) HWY_ATTR { given[tap / 3][tap % 3] = Whole::load(taps + tap * tap_stride + i); });
    float* next = out + i;
    unrolled<3>([&](int y) HWY_ATTR {
      Vector row[3];
      unrolled<3>([&](int x)
                      HWY_ATTR { row[x] = at_point(kFirstRow + y, [&](int j) HWY_ATTR { return given[j][x]; }); });
      unrolled<6>([&](int x) HWY_ATTR {
        const Vector factor = splat(static_cast<float>(factor_at(kFirstRow + y) * factor_at(x)));
        Whole::store(hn::Mul(at_point(x, [&](int j) HWY_ATTR { return row[j]; }), factor), next);
        next += plane_stride;
      });
    });
  }
}

void winograd_weights(float* out, int64_t plane_stride, const float* taps, int64_t tap_stride, int64_t count,
                      bool last_half) {
  (last_half ? transform_taps<3> : transform_taps<0>)(out, plane_stride, taps, tap_stride, count);
}

// Six values along one axis of an input tile. `get(i)` reads one, and `put(i, value)` takes a result.
template <class Get, class Put>
HWY_INLINE void transform_input(const Get& get, const Put& put) {
  Vector d[6];
  unrolled<6>([&](int i) HWY_ATTR { d[i] = get(i); });
  const Vector product = splat(kNear * kNear * kFar * kFar);
  const Vector total = splat(kNear * kNear + kFar * kFar);
  const auto put_pair = [&](int first, float point, float other) HWY_ATTR {
    const Vector even = hn::NegMulAdd(splat(other * other), d[2], d[4]);
    const Vector odd = hn::NegMulAdd(splat(other * other), d[1], d[3]);
    put(first, hn::MulAdd(splat(point), odd, even));
    put(first + 1, hn::NegMulAdd(splat(point), odd, even));
  };
  put(0, hn::MulAdd(product, d[0], hn::NegMulAdd(total, d[2], d[4])));
  put_pair(1, kNear, kFar);
  put_pair(3, kFar, kNear);
  put(5, hn::MulAdd(product, d[1], hn::NegMulAdd(total, d[3], d[5])));
}

// Six products along one axis into four outputs.
template <class Get, class Put>
HWY_INLINE void transform_output(const Get& get, const Put& put) {
  const Vector near_even = hn::Add(get(1), get(2));
  const Vector near_odd = hn::Sub(get(1), get(2));
  const Vector far_even = hn::Add(get(3), get(4));
  const Vector far_odd = hn::Sub(get(3), get(4));
  const Vector first = get(0);
  const Vector last = get(5);
  put(0, hn::Add(hn::Add(first, near_even), far_even));
  put(1, hn::MulAdd(splat(kNear), near_odd, hn::Mul(splat(kFar), far_odd)));
  put(2, hn::MulAdd(splat(kNear * kNear), near_even, hn::Mul(splat(kFar * kFar), far_even)));
  put(3, hn::MulAdd(splat(kNear * kNear * kNear), near_odd, hn::MulAdd(splat(kFar * kFar * kFar), far_odd, last)));
}

HWY_FLATTEN float winograd_input(float* out, int64_t plane_stride, const float* const* pixels, int64_t channels,
                                 const float* channel_weights) {
  Vector energy = splat(0);
  for_vectors(channels, [&](int64_t c, auto at) HWY_ATTR {
    Vector half[6][6];
    Vector squares[2] = {splat(0), splat(0)};  // Two sums, so that one need not wait for the other.
    unrolled<6>([&](int y) HWY_ATTR {
      const auto read = [&](int x) HWY_ATTR {
        const Vector element = at.load(pixels[6 * y + x] + c);
        // The tile to the right is the next, and has four columns of its own.
        if (x >= 2) hwy::Prefetch(pixels[6 * y + x] + c + 4 * channels);
        squares[x % 2] = hn::MulAdd(element, element, squares[x % 2]);
        return element;
      };
      transform_input(read, [&](int x, Vector v) HWY_ATTR { half[y][x] = v; });
    });
    unrolled<6>([&](int x) HWY_ATTR {
      transform_input([&](int y) HWY_ATTR { return half[y][x]; },
                      [&](int y, Vector v) HWY_ATTR { at.store(v, out + (6 * y + x) * plane_stride + c); });
    });
    const Vector weight = at.load(channel_weights + c);
    energy = hn::MulAdd(hn::Mul(hn::Add(squares[0], squares[1]), weight), weight, energy);
  });
  return hn::ReduceSum(kFloats, energy);
}

HWY_FLATTEN void add_capped_sums(float* sums, const float* const* pixels, int64_t channels,
                                 const float* channel_weights, float cap, float enough) {
  constexpr int64_t kChannelsAtOnce = 32;  // They are mostly enough.
  for (int64_t first = 0; first < channels && *std::min_element(sums, sums + 4) < enough; first += kChannelsAtOnce) {
    Vector blocks[4] = {splat(0), splat(0), splat(0), splat(0)};
    for_vectors(std::min(kChannelsAtOnce, channels - first), [&](int64_t c, auto at) HWY_ATTR {
      const Vector weight = at.load(channel_weights + first + c);
      unrolled<16>([&](int i) HWY_ATTR {
        const int row = i / 4;
        const int column = i % 4;
        const Vector size = hn::Abs(at.load(pixels[6 * (row + 1) + column + 1] + first + c));
        Vector& block = blocks[row / 2 * 2 + column / 2];
        block = hn::Add(block, hn::Min(hn::Mul(size, weight), splat(cap)));
      });
    });
    unrolled<4>([&](int i) HWY_ATTR { sums[i] += hn::ReduceSum(kFloats, blocks[i]); });
  }
}

HWY_FLATTEN bool winograd_output(float* out, int64_t row_stride, int64_t height, int64_t width, const float* planes,
                                 int64_t plane_stride, int64_t channels, const Epilogue& given) {
  const Epilogue epilogue = given;
  Vector zero_if_finite = splat(0);
  for_vectors(channels, [&](int64_t c, auto at) HWY_ATTR {
    Vector half[4][6];
    unrolled<6>([&](int x) HWY_ATTR {
      transform_output([&](int y) HWY_ATTR { return at.load(planes + (6 * y + x) * plane_stride + c); },
                       [&](int y, Vector v) HWY_ATTR { half[y][x] = v; });
    });
    const Vector bias = epilogue.bias ? at.load(epilogue.bias + c) : splat(0);
    unrolled<4>([&](int y) HWY_ATTR {
      if (y >= height) return;
      Vector row_total = splat(0);
      transform_output([&](int x) HWY_ATTR { return half[y][x]; },
                       [&](int x, Vector sum) HWY_ATTR {
                         const int64_t offset = y * row_stride + x * channels + c;
                         row_total = hn::Add(row_total, sum);
                         if (x < width) at.store(rectify(hn::Add(sum, bias), epilogue, offset, at), out + offset);
                       });
      zero_if_finite = hn::MulAdd(row_total, splat(0), zero_if_finite);
    });
  });
  for (int64_t y = 0; y < height; ++y) activate(out + y * row_stride, width * channels, epilogue);
  return hn::AllFalse(kFloats, hn::IsNaN(zero_if_finite));
}

}  // namespace

ImageKernels image_kernels() {
  return {depthwise,      slide<true, 0, 0>, average_pool,   winograd_weights,
          winograd_input, add_capped_sums,   winograd_output};
}

}  // namespace rushlight::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rushlight::simd {

HWY_EXPORT(image_kernels);

const ImageKernels& images() {
  static const ImageKernels kKernels = HWY_DYNAMIC_DISPATCH(image_kernels)();
  return kKernels;
}

}  // namespace rushlight::simd
#endif
