#include "toolkit/parity/overall.h"

#include <algorithm>

namespace rushlight::parity {
namespace {

// The norm of many errors varies little from one honest run to the next, and that of a few varies a lot. So the margin
// falls from kMargin for one element to 3 for ten, and to nearly 2 for many.
double norm_margin(double count) { return 2 + (kMargin - 2) / std::pow(count, 0.75); }

// Elements often err together, and then vary as fewer would. This margin covers that, where the resolution can afford
// it.
constexpr double kCautiousMargin = 3;
// Below this, a runtime's float32 is held only to the bounds of its elements: fusing and reordering change too much.
constexpr double kLeastNormLimit = 1e-3;
// With fewer elements, errors of one sign happen by chance.
constexpr double kLeastCountForBias = 32;
// An approximated function errs to one side over whole ranges, and a region may hold a few of them.
constexpr double kLeastBiasLimit = 4 * kApproximation;

}  // namespace

OverallTest::OverallTest(std::span<const double> reference, const Tensors& samples, const Format& held_in,
                         double least_error)
    : reference_(reference), masked_from_(std::min(kMaskedFrom, held_in.largest)) {
  for (const double number : reference) {
    if (!(std::abs(number) < masked_from_)) continue;
    ++count_;
    scale_ += number * number;
  }
  if (scale_ == 0) return;
  scale_ = std::sqrt(scale_ / count_);
  for (const Tensor& sample : samples) {
    const ErrorProfile drawn = profile_of(span_of(sample));
    noise_ = {std::hypot(noise_.norm, drawn.norm / std::sqrt(samples.size())),
              std::max(noise_.gain, std::abs(drawn.gain)), std::max(noise_.offset, std::abs(drawn.offset))};
  }
  // The samples lack the rounding of the result itself where the suspect holds it in a shorter type than they do.
  const double floor = held_in.epsilon / 2 + least_error / scale_;
  const double cautious = std::min(kCautiousMargin * noise_.norm, kCoarsestResolution / 2);
  limit_.norm = std::max(std::max(norm_margin(count_) * noise_.norm, cautious) + floor, kLeastNormLimit);
  // Honest errors lean to one side, too, where many elements share one rounded number. The few samples may miss that,
  // so a bias counts only if it is as large as all their noise.
  const auto bias_limit = [&](double drawn) {
    return count_ < kLeastCountForBias ? HUGE_VAL : std::max(kMargin * drawn, noise_.norm) + floor + kLeastBiasLimit;
  };
  limit_.gain = bias_limit(noise_.gain);
  limit_.offset = bias_limit(noise_.offset);
}

ErrorProfile OverallTest::profile_of(std::span<const double> numbers) const {
  if (scale_ == 0) return {};
  ErrorProfile sums;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const bool counts = std::abs(reference_[i]) < masked_from_ && std::isfinite(numbers[i]);
    if (!counts) continue;
    const double error = numbers[i] - reference_[i];
    sums.norm += error * error;
    sums.gain += error * reference_[i];
    sums.offset += error;
  }
  return {std::sqrt(sums.norm / count_) / scale_, sums.gain / count_ / scale_ / scale_, sums.offset / count_ / scale_};
}

}  // namespace rushlight::parity
