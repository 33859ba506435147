#include "ops/fast/winograd.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "ops/fast/product.h"

namespace rushlight::ops::fast {
namespace {

constexpr int64_t kOutputSide = 4;
constexpr int64_t kInputSide = 6;
constexpr int64_t kPoints = kInputSide * kInputSide;
// Tiles that go through the three steps together: enough to reuse the weights, few enough to stay in cache.
constexpr int64_t kBlockBytes = int64_t{400} << 10;
constexpr int64_t kLeastBlock = 24;

// Evaluates three taps at the six points, with the factors that interpolation needs. It works on rows of `count`
// kernels.
template <class Out, class In>
void transform_taps(Out* out, int64_t out_stride, const In* taps, int64_t tap_stride, int64_t count) {
  constexpr double kNear = simd::kWinogradNear;
  constexpr double kFar = simd::kWinogradFar;
  constexpr double kAtZero = 1 / (kNear * kNear * kFar * kFar);
  constexpr double kAtNear = 1 / (2 * kNear * kNear * (kNear * kNear - kFar * kFar));
  constexpr double kAtFar = 1 / (2 * kFar * kFar * (kFar * kFar - kNear * kNear));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const double a = taps[i];
    const double b = taps[tap_stride + i];
    const double c = taps[2 * tap_stride + i];
    out[i] = static_cast<Out>(kAtZero * a);
    out[out_stride + i] = static_cast<Out>(kAtNear * (a + kNear * kNear * c + kNear * b));
    out[2 * out_stride + i] = static_cast<Out>(kAtNear * (a + kNear * kNear * c - kNear * b));
    out[3 * out_stride + i] = static_cast<Out>(kAtFar * (a + kFar * kFar * c + kFar * b));
    out[4 * out_stride + i] = static_cast<Out>(kAtFar * (a + kFar * kFar * c - kFar * b));
    out[5 * out_stride + i] = static_cast<Out>(c);
  }
}

// One convolution in progress.
struct Tiling {
  const Tensors& sources;
  const Tensor& y;
  const Geometry& g;
  const simd::Epilogue& epilogue;
  Floats zeros;
  int64_t down = ceil_div(g.output[0], kOutputSide);
  int64_t across = ceil_div(g.output[1], kOutputSide);

  struct Corner {
    int64_t image, row, column;
  };
  Corner corner(int64_t tile) const {
    return {tile / (down * across), tile / across % down * kOutputSide, tile % across * kOutputSide};
  }

  void read(int64_t tile, float* planes, int64_t plane_stride) const {
    const Corner at = corner(tile);
    const int64_t height = g.input[0];
    const int64_t width = g.input[1];
    const int64_t top = at.row - g.pads_begin[0];
    const int64_t left = at.column - g.pads_begin[1];
    std::array<const float*, kPoints> pixels;
    for (const Tensor& source : sources) {
      const int64_t channels = source.sizes()[1];
      const float* image = static_cast<const float*>(source.const_data_ptr()) + at.image * height * width * channels;
      auto* pixel = pixels.begin();
      for (int64_t row = top; row < top + kInputSide; ++row) {
        for (int64_t column = left; column < left + kInputSide; ++column) {
          const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
          *pixel++ = is_inside ? image + (row * width + column) * channels : zeros.data();
        }
      }
      simd::images().winograd_input(planes, plane_stride, pixels.data(), channels);
      planes += channels;
    }
  }

  // The 4x4 pixels of a tile, moved down and right by `shift`. Their addresses need not be valid.
  void prefetch(const Tensor& image, int64_t tile, int64_t shift) const {
    const Corner at = corner(tile);
    const at::IntArrayRef sizes = image.sizes();
    const auto first = reinterpret_cast<uintptr_t>(image.const_data_ptr());
    for (int64_t row = at.row + shift; row < at.row + shift + kOutputSide; ++row) {
      const int64_t begin = ((at.image * sizes[2] + row) * sizes[3] + at.column + shift) * sizes[1] * 4;
      for (int64_t byte = begin; byte < begin + kOutputSide * sizes[1] * 4; byte += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(first + static_cast<uintptr_t>(byte)), 0, 2);
      }
    }
  }

  bool write(int64_t tile, const float* planes, int64_t plane_stride) const {
    const Corner at = corner(tile);
    const int64_t channels = y.sizes()[1];
    const int64_t offset = ((at.image * g.output[0] + at.row) * g.output[1] + at.column) * channels;
    return simd::images().winograd_output(
        static_cast<float*>(y.data_ptr()) + offset, g.output[1] * channels, std::min(kOutputSide, g.output[0] - at.row),
        std::min(kOutputSide, g.output[1] - at.column), planes, plane_stride, channels, epilogue.at(offset, 0));
  }
};

}  // namespace

bool Winograd::pays(const Geometry& g, int64_t batch, int64_t inputs, int64_t outputs) {
  if (g.kernel != Ints{3, 3} || g.strides != Ints{1, 1} || g.dilations != Ints{1, 1} || inputs < 16 || outputs < 16)
    return false;
  const int64_t tiles = batch * ceil_div(g.output[0], kOutputSide) * ceil_div(g.output[1], kOutputSide);
  return tiles >= 9 && batch * g.output[0] * g.output[1] >= 8 * tiles;
}

Winograd::Winograd(const Tensor& weights) : inputs_(weights.size(1)), outputs_(weights.size(0)) {
  const int64_t size = packed_size(inputs_, outputs_);
  const int64_t width = simd::products().panel_width;
  const Tensor source = weights.contiguous();
  packed_ = allocate({kPoints, size});
  // The nine taps are packed first. The transform treats all elements alike, so it keeps that layout.
  at::parallel_for(0, ceil_div(outputs_, width), 1, [&](int64_t begin, int64_t end) {
    constexpr int64_t kChunk = 256;
    const Tensor taps = allocate({9, inputs_ * width});
    std::array<double, 3 * kInputSide * kChunk> half{};
    for (int64_t first = begin * width; first < end * width; first += width) {
      const int64_t columns = std::min(width, outputs_ - first);
      const int64_t count = packed_size(inputs_, columns);
      for (int64_t tap = 0; tap < 9; ++tap)
        pack(taps.data_ptr<float>() + tap * count, floats(source) + first * inputs_ * 9 + tap, inputs_, columns, 9,
             inputs_ * 9);
      for (int64_t i = 0; i < count; i += kChunk) {
        const int64_t chunk = std::min(kChunk, count - i);
        for (int64_t row = 0; row < 3; ++row)
          transform_taps(half.data() + row * kInputSide * kChunk, kChunk, floats(taps) + 3 * row * count + i, count,
                         chunk);
        for (int64_t column = 0; column < kInputSide; ++column) {
          transform_taps(packed_.data_ptr<float>() + column * size + first * inputs_ + i, kInputSide * size,
                         half.data() + column * kChunk, kInputSide * kChunk, chunk);
        }
      }
    }
  });
}

bool Winograd::operator()(const Tensors& sources, const Tensor& y, const Geometry& geometry,
                          const simd::Epilogue& epilogue) const {
  const Tiling tiling{sources, y, geometry, epilogue, Floats(static_cast<size_t>(inputs_))};
  const int64_t tiles = y.size(0) * tiling.down * tiling.across;
  const int64_t matrix_size = packed_.size(1);
  const bool is_cold = std::cmp_greater(packed_.nbytes(), kBlockBytes);
  const int64_t largest_block = std::max(kBlockBytes / (kPoints * 4 * (inputs_ + outputs_)) / 6 * 6,
                                         packed_.nbytes() > (size_t{2} << 20) ? 2 * kLeastBlock : kLeastBlock);
  const bool is_large = std::cmp_greater(y.nbytes(), 2 * kBlockBytes);
  std::atomic<bool> all_finite = true;

  // Inside a parallel region, the loops within run on one thread.
  const auto run = [&](int64_t begin, int64_t end) {
    const int64_t block =
        std::min(ceil_div(ceil_div(end - begin, ceil_div(end - begin, largest_block)), 6) * 6, end - begin);
    // The padding keeps the planes from falling on the same cache sets.
    const int64_t input_plane = block * inputs_ + simd::kMaxLanes;
    const int64_t output_plane = block * outputs_ + simd::kMaxLanes;
    const Tensor scratch = allocate({kPoints * (input_plane + output_plane)});
    auto* transformed = scratch.data_ptr<float>();
    float* products = transformed + kPoints * input_plane;
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      share_work(count, 1, [&](int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) tiling.read(first + i, transformed + i * inputs_, input_plane);
      });
      share_work(kPoints, 1, [&](int64_t from, int64_t to) {
        for (int64_t point = from; point < to; ++point) {
          const Panels weights{reinterpret_cast<const char*>(floats(packed_) + point * matrix_size),
                               inputs_,
                               outputs_,
                               0,
                               false,
                               is_cold};
          multiply(Rows::of(transformed + point * input_plane, count, inputs_), weights,
                   {products + point * output_plane, outputs_});
          // The transforms would wait for memory, which has nothing to do now.
          for (int64_t i = point * count / kPoints; is_large && i < (point + 1) * count / kPoints; ++i) {
            tiling.prefetch(y, first + i, 0);
            for (const Tensor& source : sources) tiling.prefetch(source, first + count + i, 1);
          }
        }
      });
      share_work(count, 1, [&](int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) {
          if (!tiling.write(first + i, products + i * outputs_, output_plane)) all_finite = false;
        }
      });
    }
  };
  // With many tiles each thread takes its own. With few, the threads share them and divide the weights.
  if (tiles >= kLeastBlock * at::get_num_threads()) {
    share_work(tiles, std::min(largest_block, tiles / at::get_num_threads()), run);
  } else {
    run(0, tiles);
  }
  return all_finite;
}

}  // namespace rushlight::ops::fast
