#include "kernels/conv/resample.h"

#include <algorithm>

#include "kernels/conv/image.h"

namespace rushlight::kernels {
namespace {

// The taps of one axis as plain arrays.
class Filter {
 public:
  explicit Filter(const Taps& taps)
      : count_(taps.sources.size(0)),
        positions_(taps.sources.size(1)),
        sources_(taps.sources.const_data_ptr<int64_t>()) {
    if (taps.weights.defined())
      weights_.assign(taps.weights.const_data_ptr<double>(),
                      taps.weights.const_data_ptr<double>() + taps.weights.numel());
  }

  // `in` is [length, size], and `out` one position of the result.
  void write_slice(float* out, const float* in, int64_t position, int64_t size) const {
    if (weights_.empty()) {
      std::copy_n(in + sources_[position] * size, size, out);
    } else {
      simd::rows().blend(out, in, size, sources_ + position, weights_.data() + position, count_, positions_);
    }
  }

  // All positions of an innermost axis.
  void write_row(float* out, const float* in) const {
    if (weights_.empty()) {
      for (int64_t i = 0; i < positions_; ++i) out[i] = in[sources_[i]];
    } else if (count_ == 2) {
      blend_row(out, in, 2);  // As a constant, it unrolls the loop of linear interpolation.
    } else {
      blend_row(out, in, count_);
    }
  }

 private:
  C10_ALWAYS_INLINE void blend_row(float* out, const float* in, int64_t taps) const {
    const float* weights = weights_.data();
    for (int64_t i = 0; i < positions_; ++i) {
      const float first = in[sources_[i]];
      float sum = first * weights[i];
      bool is_flat = true;
      for (int64_t tap = 1; tap < taps; ++tap) {
        const float value = in[sources_[tap * positions_ + i]];
        sum += weights[tap * positions_ + i] * value;
        is_flat &= value == first;
      }
      out[i] = is_flat ? first : sum;
    }
  }

  int64_t count_;
  int64_t positions_;
  const int64_t* sources_;
  Floats weights_;
};

}  // namespace

Tensor resample(const Tensor& x, int64_t axis, const Taps& taps) {
  if (!x.is_cpu() || x.scalar_type() != at::kFloat || x.numel() == 0) return {};
  const bool by_pixel = x.dim() > 2 && axis > 1 && x.stride(1) == 1 && !x.is_contiguous();
  const Tensor source = by_pixel ? to_channels_last(x) : dense(x);
  const int64_t positions = taps.sources.size(1);
  at::DimVector shape(x.sizes());
  shape[static_cast<size_t>(axis)] = positions;
  Tensor y = by_pixel ? allocate_channels_last(shape) : allocate(shape);
  if (positions == 0) return y;

  const Filter filter(taps);
  const int64_t inner = y.stride(axis);
  const int64_t block = x.size(axis) * inner;
  const float* in = floats(source);
  auto* out = y.data_ptr<float>();
  if (inner == 1) {
    parallel_ranges(x.numel() / block, 4 * positions, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) filter.write_row(out + row * positions, in + row * block);
    });
    return y;
  }
  parallel_ranges(y.numel() / inner, 2 * inner, [&](int64_t begin, int64_t end) {
    for (int64_t slice = begin; slice < end; ++slice)
      filter.write_slice(out + slice * inner, in + slice / positions * block, slice % positions, inner);
  });
  return y;
}

}  // namespace rushlight::kernels
