#include "kernels/conv/winograd_guard.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rushlight::kernels {
namespace {

constexpr int64_t kTaps = 9;

// A weight is small below this share of its filter's root mean square. Of normally distributed ones, 0.8% are.
constexpr float kSmallWeight = 0.01F;
// A filter may have so many of them. It is less than a ninth, so that one with an unused tap is refused.
constexpr double kMostSmallShare = 0.1;
// The four weights that meet a block of 2x2 pixels are weak if their root mean square is below this share of their
// filter's. Pruning and weight decay leave such channels in a filter.
constexpr float kWeakBlock = 0.1F;

// The error is at most about 4e-6 of the tile's Euclidean norm times the filter's root mean square. So a window's terms
// must add up to 0.04 of that product, and are asked for five times as much, in case their weights are the smaller
// ones.
constexpr float kNeededShare = 0.2F;
// No term counts for more than this part of what is needed, since any one weight may be near 0.
constexpr float kLeastTerms = 8;
// Below this, the squares that make up the energy may have underflowed.
constexpr float kLeastEnergy = 1e-30F;

// The nine weights that join one channel to each of some filters.
struct Kernels {
  const float* weights;
  int64_t tap_stride;
  size_t channel;
  int64_t first_filter;
  int64_t count;

  float at(int64_t tap, int64_t i) const { return weights[tap * tap_stride + i]; }
  // A double, since weight decay leaves filters whose squares no float can hold.
  double square(int64_t tap, int64_t i) const { return double{at(tap, i)} * at(tap, i); }
};

// All kernels of one filter are visited by the same thread.
template <class Visit>
void for_each_channel(const Panels& taps, const Visit& visit) {
  const int64_t channels = taps.depth / kTaps;
  const int64_t panel_width = simd::products().panel_width;
  share_work(ceil_div(taps.columns, panel_width), 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * panel_width; first < end * panel_width; first += panel_width) {
      const int64_t count = std::min(panel_width, taps.columns - first);
      const int64_t width = packed_size(1, count);
      const auto* panel = reinterpret_cast<const float*>(taps.panel_at(first));
      for (int64_t channel = 0; channel < channels; ++channel)
        visit(Kernels{panel + channel * width, channels * width, static_cast<size_t>(channel), first, count});
    }
  });
}

// The size of each kernel is taken to be that of its channel times that of its filter, as root mean squares.
class TypicalSizes {
 public:
  explicit TypicalSizes(const Panels& taps)
      : channels(static_cast<size_t>(taps.depth / kTaps), 1),
        filters(static_cast<size_t>(taps.columns)),
        squares_(allocate({taps.depth / kTaps, taps.columns}, at::kDouble)) {
    for_each_channel(taps, [&](const Kernels kernels) {
      double* sums = row(kernels.channel) + kernels.first_filter;
      std::fill_n(sums, kernels.count, 0);
      for (int64_t tap = 0; tap < kTaps; ++tap) {
#pragma omp simd
        for (int64_t i = 0; i < kernels.count; ++i) sums[i] += kernels.square(tap, i);
      }
    });
    // In this order each filter has an equal say in the size of a channel, however small its weights are.
    fit_filters();
    fit_channels();
    fit_filters();
  }

  double live_weights() const {
    return static_cast<double>(kTaps * (std::ssize(channels) - std::ranges::count(channels, 0)));
  }

  Doubles channels;  // The largest is 1.
  Doubles filters;

 private:
  static double inverse_square(double size) { return size == 0 ? 0 : 1 / (size * size); }
  double* row(size_t channel) const { return squares_.data_ptr<double>() + channel * filters.size(); }

  void fit_filters() {
    Doubles sums(filters.size());
    for (size_t channel = 0; channel < channels.size(); ++channel) {
      const double* squares = row(channel);
      const double factor = inverse_square(channels[channel]);
#pragma omp simd
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += squares[i] * factor;
    }
    std::ranges::transform(sums, filters.begin(),
                           [count = live_weights()](double sum) { return std::sqrt(sum / count); });
  }

  void fit_channels() {
    Doubles factors(filters.size());
    std::ranges::transform(filters, factors.begin(), inverse_square);
    for (size_t channel = 0; channel < channels.size(); ++channel)
      channels[channel] = std::sqrt(std::transform_reduce(factors.begin(), factors.end(), row(channel), 0.0));
    for (const double largest = std::ranges::max(channels); double& size : channels) size /= largest;
  }

  Tensor squares_;  // For each channel and filter, the sum of the squares of nine weights.
};

// The most that any one filter has of each.
struct Shortcomings {
  float small_weights;
  float weak_channels;
};

Shortcomings shortcomings_of(const Panels& taps, const TypicalSizes& sizes) {
  Floats small_weights(sizes.filters.size());
  Floats weak_channels(sizes.filters.size());
  Floats inverses;
  for (const double size : sizes.filters) inverses.push_back(static_cast<float>(1 / size));
  for_each_channel(taps, [&](const Kernels kernels) {
    const auto by_channel = static_cast<float>(1 / sizes.channels[kernels.channel]);
    const float* by_filter = inverses.data() + kernels.first_filter;
    float* small = small_weights.data() + kernels.first_filter;
    float* weak = weak_channels.data() + kernels.first_filter;
#pragma omp simd
    for (int64_t i = 0; i < kernels.count; ++i) {
      // In a channel or a filter of zeros this is NaN, which is neither small nor weak.
      const auto square = [&](int64_t tap) {
        const float relative = kernels.at(tap, i) * by_filter[i] * by_channel;
        return relative * relative;
      };
      const auto is_weak = [&](int64_t corner) {
        return square(corner) + square(corner + 1) + square(corner + 3) + square(corner + 4) <
               4 * kWeakBlock * kWeakBlock;
      };
      const auto count_small = [&](int64_t row) {
        const auto one = [&](int64_t tap) { return square(tap) < kSmallWeight * kSmallWeight ? 1.0F : 0.0F; };
        return one(3 * row) + one(3 * row + 1) + one(3 * row + 2);
      };
      small[i] += count_small(0) + count_small(1) + count_small(2);
      weak[i] += is_weak(0) + is_weak(1) + is_weak(3) + is_weak(4) > 0 ? 1.0F : 0.0F;
    }
  });
  return {std::ranges::max(small_weights), std::ranges::max(weak_channels)};
}

// The transforms would round its sums, which are exact on whole numbers.
bool has_exact_filter(const Panels& taps) {
  const int64_t panel_width = simd::products().panel_width;
  for (int64_t filter = 0; filter < taps.columns; ++filter) {
    const int64_t first = filter / panel_width * panel_width;
    const int64_t width = packed_size(1, std::min(panel_width, taps.columns - first));
    const auto weights = std::views::iota(int64_t{0}, taps.depth) | std::views::transform([&](int64_t row) {
                           return reinterpret_cast<const float*>(taps.panel_at(first))[row * width + filter - first];
                         });
    if (std::ranges::all_of(weights, is_exact_weight) && std::ranges::count(weights, 0) < taps.depth) return true;
  }
  return false;
}

bool is_zero(const WinogradGuard::Part& part) {
  return std::ranges::all_of(part.pixels, [&](const float* pixel) {
    return simd::rows().range(pixel, part.channels) == std::pair(0.0F, 0.0F);
  });
}

}  // namespace

WinogradGuard::WinogradGuard(const Panels& taps) {
  const TypicalSizes sizes(taps);
  if (!std::ranges::all_of(sizes.channels, [](double size) { return std::isfinite(size); }) || has_exact_filter(taps))
    return;
  channel_weights_.assign(sizes.channels.begin(), sizes.channels.end());
  const Shortcomings worst = shortcomings_of(taps, sizes);
  accepts_weights_ = worst.small_weights <= kMostSmallShare * sizes.live_weights();
  weak_terms_ = 4 * worst.weak_channels;
}

bool WinogradGuard::accepts_tile(std::span<const Part> parts, float energy, int64_t height, int64_t width) const {
  if (!std::isfinite(energy)) return false;
  if (energy < kLeastEnergy) return std::ranges::all_of(parts, is_zero);
  const float needed = kNeededShare * std::sqrt(energy);
  const float cap = needed / (kLeastTerms + weak_terms_);
  const float enough = needed + weak_terms_ * cap;
  // The windows of the first two outputs along an axis share pixels 1 and 2, and those of the last two 3 and 4.
  // A block whose outputs lie beyond the image needs nothing.
  std::array<float, 4> sums{0, width > 2 ? 0 : enough, height > 2 ? 0 : enough, width > 2 && height > 2 ? 0 : enough};
  const float* weights = channel_weights();
  for (const Part& part : parts) {
    simd::images().add_capped_sums(sums.data(), part.pixels.data(), part.channels, weights, cap, enough);
    weights += part.channels;
  }
  return std::ranges::min(sums) >= enough;
}

}  // namespace rushlight::kernels
