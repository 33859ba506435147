#include "toolkit/parity/draws.h"

#include <ATen/ATen.h>

#include "support/text.h"

namespace rushlight::parity {
namespace {

// A mean lies this many standard errors from its expectation in less than one of a million honest runs, even if its
// distribution is still a little skewed.
constexpr double kMostDeviations = 6;
// The sum of fewer draws is too far from a normal distribution.
constexpr int64_t kLeastDraws = 32;

using Objection = std::optional<std::string>;

Objection unless_all(const Tensor& holds, std::string_view what) {
  const auto count = (~holds).count_nonzero().item<int64_t>();
  return count == 0 ? Objection{} : text("{} of {} elements are not {}", count, holds.numel(), what);
}

// `z` should have mean 0 and variance 1. `square_variance` is the variance of its square.
Objection unless_standard(const Tensor& z, double square_variance) {
  if (z.numel() < kLeastDraws) return std::nullopt;
  const double root = std::sqrt(static_cast<double>(z.numel()));
  const auto mean = z.mean().item<double>();
  const auto square = z.square().mean().item<double>();
  if (!(std::abs(mean) * root <= kMostDeviations)) return text("its mean is off by {:.2g} standard deviations", mean);
  if (std::abs(square - 1) * root <= kMostDeviations * std::sqrt(square_variance)) return std::nullopt;
  return text("its variance is {:.2g} times what it should be", square);
}

Objection unless_as_often(const Tensor& happened, const Tensor& probability, std::string_view what) {
  const Tensor p = probability.expand_as(happened);
  const auto count = happened.count_nonzero().item<double>();
  const auto expected = p.sum().item<double>();
  const auto variance = (p * (1 - p)).sum().item<double>();
  // The count of a rare event has a longer tail than its variance says.
  const double room = variance == 0 ? 0.5 : kMostDeviations * (std::sqrt(variance) + 1);
  if (std::abs(count - expected) <= room) return std::nullopt;
  return text("{:.0f} of {} elements are {}, where about {:.0f} should be", count, happened.numel(), what, expected);
}

Objection judge_dropout(const Tracks& inputs, size_t output, const Tensor& y, double rounding) {
  const double kept = 1 - (inputs[1].local.is_none() ? 0.5 : to_double(inputs[1].local.tensor()));
  const Tensor probability = at::scalar_tensor(kept, at::kDouble);
  if (output == 1) return unless_as_often(y != 0, probability, "kept");
  const Tensor x = numbers_of(inputs[0].local);
  const double room = kMargin * (spread_among(span_of(x), numbers_of_alike(inputs[0].samples, inputs[0].local), 0));
  const Tensor is_scaled = at::isclose(y * kept, x, rounding, room, /*equal_nan=*/true);
  if (Objection objection = unless_all(is_scaled | (y == 0), "zero, or the input divided by 1 - ratio"))
    return objection;
  return unless_as_often(y.masked_select(x.abs() > room) != 0, probability, "kept");
}

}  // namespace

std::optional<std::string> find_implausibility(const Node& node, const Tracks& inputs, size_t output,
                                               const Tensor& given) {
  const Tensor y = numbers_of(given);
  const double rounding = kMargin * epsilon_of(given.scalar_type());
  if (node.is("Dropout")) return judge_dropout(inputs, output, y, rounding);
  if (node.is("Bernoulli")) {
    if (Objection objection = unless_all((y == 0) | (y == 1), "0 or 1")) return objection;
    return unless_as_often(y, numbers_of(inputs[0].local), "1");
  }
  if (node.is("Multinomial")) {
    const Tensor probabilities = inputs[0].local.tensor().to(at::kDouble).softmax(1);
    if (Objection objection = unless_all((y >= 0) & (y < probabilities.size(1)), "classes")) return objection;
    const auto [best, likeliest] = probabilities.max(1, true);
    return unless_as_often(given == likeliest, best, "their row's likeliest class");
  }
  if (node.op_type.starts_with("RandomUniform")) {
    const double low = node.attr<float>("low");
    const double high = node.attr<float>("high");
    const double room = rounding * std::max(std::abs(low), std::abs(high));
    if (Objection objection = unless_all((y >= low - room) & (y <= high + room), "between low and high"))
      return objection;
    constexpr double kSquareVariance = 0.8;
    return high - low <= room ? Objection{}
                              : unless_standard((y - (low + high) / 2) / (high - low) * std::sqrt(12), kSquareVariance);
  }
  const double mean = node.attr<float>("mean");
  const double scale = node.attr<float>("scale");
  if (Objection objection = unless_all(y.isfinite(), "numbers")) return objection;
  return std::abs(scale) <= rounding * std::abs(mean) ? Objection{} : unless_standard((y - mean) / scale, 2);
}

}  // namespace rushlight::parity
