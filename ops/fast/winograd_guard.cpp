#include "ops/fast/winograd_guard.h"

#include <algorithm>
#include <cmath>

namespace rushlight::ops::fast {
namespace {

constexpr int64_t kTaps = 9;

// A weight is small below this share of its filter's root mean square. Of normally distributed ones, 0.8% are.
constexpr double kSmallWeight = 0.01;
// A filter may have so many of them. It is less than a ninth, so that one with an unused tap is refused.
constexpr double kMostSmallShare = 0.1;
// The four weights that meet a block of 2x2 pixels are weak if their root mean square is below this share of their
// filter's. Pruning and weight decay leave such channels in a filter.
constexpr double kWeakBlock = 0.1;

// The error is at most about 4e-6 of the tile's Euclidean norm times the filter's root mean square. So a window's terms
// must add up to 0.04 of that product, and are asked for five times as much, in case their weights are the smaller
// ones.
constexpr float kNeededShare = 0.2F;
// No term counts for more than this part of what is needed, since any one weight may be near 0.
constexpr float kLeastTerms = 8;
// Below this, the squares that make up the energy may have underflowed.
constexpr float kLeastEnergy = 1e-30F;

// Calls `visit(channel, first_filter, weights)` with each row of each panel.
template <class Visit>
void for_each_row(const Panels& taps, const Visit& visit) {
  const int64_t channels = taps.depth / kTaps;
  for (int64_t first = 0; first < taps.columns; first += simd::products().panel_width) {
    const int64_t count = std::min(simd::products().panel_width, taps.columns - first);
    const int64_t width = packed_size(1, count);
    const auto* weights = reinterpret_cast<const float*>(taps.panel_at(first));
    for (int64_t row = 0; row < taps.depth; ++row)
      visit(static_cast<size_t>(row % channels), first, std::span(weights + row * width, static_cast<size_t>(count)));
  }
}

// For each filter, the mean of `term(weight / its channel's size, filter)`.
template <class Term>
Doubles mean_by_filter(const Panels& taps, const Doubles& channel_sizes, const Term& term) {
  Doubles means(static_cast<size_t>(taps.columns));
  const auto live =
      static_cast<double>(kTaps * std::ranges::count_if(channel_sizes, [](double size) { return size != 0; }));
  for_each_row(taps, [&](size_t channel, int64_t first, std::span<const float> weights) {
    if (channel_sizes[channel] == 0) return;
    const double factor = 1 / channel_sizes[channel];
    double* sums = means.data() + first;
#pragma omp simd
    for (size_t i = 0; i < weights.size(); ++i) sums[i] += term(weights[i] * factor, static_cast<size_t>(first) + i);
  });
  for (double& mean : means) mean /= live;
  return means;
}

double square(double weight, size_t /*filter*/) { return weight * weight; }

// Each filter has an equal say in it, however small its weights are.
Doubles sizes_of_channels(const Panels& taps) {
  const auto channels = static_cast<size_t>(taps.depth / kTaps);
  Doubles inverse_squares = mean_by_filter(taps, Doubles(channels, 1), square);
  for (double& value : inverse_squares) value = value == 0 ? 0 : 1 / value;
  Doubles sizes(channels);
  for_each_row(taps, [&](size_t channel, int64_t first, std::span<const float> weights) {
    const double* factors = inverse_squares.data() + first;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < weights.size(); ++i) sum += factors[i] * weights[i] * weights[i];
    sizes[channel] += sum;
  });
  const double largest = std::ranges::max(sizes);
  for (double& size : sizes) size = std::sqrt(size / largest);
  return sizes;
}

// The most channels in any one filter that have a weak block. `squares` has each filter's mean square.
int64_t most_weak_channels(const Panels& taps, const Doubles& channel_sizes, const Doubles& squares) {
  const int64_t channels = taps.depth / kTaps;
  Doubles counts(squares.size());
  for (int64_t first = 0; first < taps.columns; first += simd::products().panel_width) {
    const int64_t count = std::min(simd::products().panel_width, taps.columns - first);
    const int64_t width = packed_size(1, count);
    const auto* weights = reinterpret_cast<const float*>(taps.panel_at(first));
    const double* filter_squares = squares.data() + first;
    double* weak = counts.data() + first;
    for (const double size : channel_sizes) {
      const double limit = 4 * (kWeakBlock * size) * (kWeakBlock * size);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const auto tap = [&](int64_t number) { return square(weights[number * channels * width + i], 0); };
        const auto block = [&](int64_t corner) {
          return tap(corner) + tap(corner + 1) + tap(corner + 3) + tap(corner + 4);
        };
        const double least = std::min(std::min(block(0), block(1)), std::min(block(3), block(4)));
        weak[i] += least < limit * filter_squares[i] ? 1 : 0;
      }
      weights += width;
    }
  }
  return static_cast<int64_t>(std::ranges::max(counts));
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
  const Doubles sizes = sizes_of_channels(taps);
  if (!std::ranges::all_of(sizes, [](double size) { return std::isfinite(size); }) || has_exact_filter(taps)) return;
  channel_weights_.assign(sizes.begin(), sizes.end());
  const Doubles squares = mean_by_filter(taps, sizes, square);
  const Doubles small_shares = mean_by_filter(taps, sizes, [&](double weight, size_t filter) {
    return weight * weight < kSmallWeight * kSmallWeight * squares[filter] ? 1.0 : 0.0;
  });
  accepts_weights_ = std::ranges::max(small_shares) <= kMostSmallShare;
  weak_terms_ = 4 * static_cast<float>(most_weak_channels(taps, sizes, squares));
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

}  // namespace rushlight::ops::fast
