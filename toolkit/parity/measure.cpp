#include "toolkit/parity/measure.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "support/text.h"
#include "toolkit/parity/overall.h"

namespace rushlight::parity {
namespace {

using Kind = Arithmetic::Kind;

// Judges the elements one by one, once what they share is known, and then together.
class Scale {
 public:
  Scale(const Value& actual, const Expectation& expected)
      : expected_(expected),
        actual_(numbers_of(actual)),
        reference_(numbers_of(expected.reference)),
        samples_(numbers_of_alike(expected.samples, expected.reference)),
        ties_(numbers_of_alike(expected.ties, expected.reference)),
        size_(size_of(span_of(reference_), expected.held_in)) {
    const ElementType type = leaf_type(actual);
    const bool is_numeric = type != ElementType::kString && type != ElementType::kUndefined;
    is_real_ = is_numeric && (is_real(type) || c10::isComplexType(dtype_of(type)));
    if (!is_real_ && !(is_numeric && c10::isFloatingType(dtype_of(type))))
      differs_ = numbers_of(actual, at::kLong) != numbers_of(expected.reference, at::kLong);
    if (!ties_.empty() || !is_real_) ties_.insert(ties_.end(), samples_.begin(), samples_.end());
    if (expected.is_tied) is_tied_ = expected.is_tied(actual.tensor()).contiguous().view({-1});
    choose_bound(is_numeric && type != ElementType::kBool);
  }

  Measurement measure(const Value& actual) const {
    const auto got = span_of(actual_);
    const auto wanted = span_of(reference_);
    const bool* differs = differs_.defined() ? differs_.const_data_ptr<bool>() : nullptr;
    Measurement result{.distance = distance_of(got, wanted, expected_.held_in), .count = std::ssize(got)};
    size_t worst = 0;
    for (size_t i = 0; i < got.size(); ++i) {
      double excess = excess_of(got[i], wanted[i], differs && differs[i]);
      if (excess > 1) excess = second_opinion(i, excess, result);
      if (excess > result.excess) std::tie(result.excess, worst) = std::pair(excess, i);
      static constexpr std::array kEdges{1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3, 1e4};
      size_t bin = 0;
      while (bin < kEdges.size() && excess > kEdges[bin]) ++bin;
      ++result.histogram[bin];
    }
    if (result.excess > 0)
      result.worst_element = describe_element(actual, expected_.reference, static_cast<int64_t>(worst));
    measure_together(result);
    return result;
  }

 private:
  void choose_bound(bool has_distances) {
    const Arithmetic& arithmetic = expected_.arithmetic;
    const Format& held_in = expected_.held_in;
    if (expected_.fixed && has_distances) {
      std::tie(absolute_, relative_) = *expected_.fixed;
    } else if (is_real_) {
      const double unit = arithmetic.unit(held_in);
      const bool is_stepped = arithmetic.jumps && arithmetic.kind == Kind::kExact;
      const double spread = is_stepped ? 0 : spread_among(span_of(reference_), samples_, unit);
      const double terms = std::max(arithmetic.kind >= Kind::kSum ? size_ : 0, expected_.hidden_terms);
      least_error_ = held_in.tiniest + expected_.hidden_terms * held_in.epsilon;
      if (expected_.may_be_fused) least_error_ += expected_.approximation * size_;
      // An approximation's error does not shrink with its result. In a shorter type, it is that type's rounding of 1.
      if (arithmetic.kind == Kind::kActivation) least_error_ += std::max(expected_.approximation, held_in.epsilon);
      absolute_ = kMargin * (spread + held_in.epsilon * terms) + least_error_;
      relative_ = kMargin * unit;
    } else if (expected_.follows_a_tie && expected_.leeway == Leeway::kRange && has_distances) {
      absolute_ = kMargin * spread_among(span_of(reference_), samples_, 0);
    }
  }

  double excess_of(double got, double wanted, bool known_to_differ) const {
    if (is_same(got, wanted) && !known_to_differ) return 0;
    const double error = std::max(std::abs(got - wanted), known_to_differ ? 1.0 : 0.0);
    const double bound = absolute_ + relative_ * std::abs(wanted);
    if (!std::isfinite(error)) return HUGE_VAL;
    // An integer that must be exact is ranked as if it were a float.
    return bound > 0 ? error / bound : 2 + error / (kMargin * epsilon_of(at::kFloat) * std::max(size_, 1.0));
  }

  bool is_explained_by_a_tie(size_t i, double got, double wanted) const {
    if (expected_.fixed) return false;
    if (is_tied_.defined()) return is_tied_.const_data_ptr<bool>()[i];
    double low = wanted;
    double high = wanted;
    for (const Tensor& tie : ties_) {
      const double result = span_of(tie)[i];
      if (result != wanted && excess_of(got, result, false) <= 1) return true;
      std::tie(low, high) = std::pair(std::min(low, result), std::max(high, result));
    }
    return expected_.leeway == Leeway::kRange && low < got && got < high;
  }

  // For an element that is out of its bound: 0 if there is an honest way to it.
  double second_opinion(size_t i, double excess, Measurement& result) const {
    const double got = span_of(actual_)[i];
    const double wanted = span_of(reference_)[i];
    // Converters to float16 replace a constant that is out of range by 65504 or by 10000.
    const double largest = expected_.held_in.largest;
    const bool overflows = is_real_ && std::isfinite(wanted) && std::abs(wanted) * (1 + relative_) > largest &&
                           got * wanted > 0 && std::abs(got) >= largest / 8;
    const bool is_on_an_edge = !std::isfinite(got - wanted) && std::ranges::any_of(samples_, [&](const Tensor& sample) {
      const double drawn = span_of(sample)[i];
      return std::isfinite(got) ? excess_of(got, drawn, false) <= 1 : is_same(drawn, got);
    });
    if (overflows || is_on_an_edge) return 0;
    if (is_explained_by_a_tie(i, got, wanted)) {
      ++result.ties;
      return 0;
    }
    ++result.wrong;
    result.new_nans += std::isnan(got) ? 1 : 0;
    result.new_infinities += std::isinf(got) && std::isfinite(wanted) ? 1 : 0;
    return excess;
  }

  void measure_together(Measurement& result) const {
    const OverallTest test(span_of(reference_), samples_, expected_.held_in, least_error_);
    if (test.scale() == 0) {
      // Beside zeros, any error is infinitely large. But if honest runs give just zeros, no error has passed.
      const bool is_certain =
          expected_.leeway == Leeway::kChoice || spread_among(span_of(reference_), samples_, 0) == 0;
      result.resolution = is_certain ? 0 : HUGE_VAL;
      return;
    }
    const ErrorProfile error = test.profile_of(span_of(actual_));
    result.noise = test.noise();
    result.is_rescaled = result.count >= kLeastCountToRescale && std::abs(error.gain) > kRescaledFrom * error.norm;
    // An error that is larger in the norm than all bounds together has an element beyond its own.
    result.resolution = absolute_ / test.scale() + relative_;
    if (expected_.fixed || expected_.leeway == Leeway::kChoice) return;
    const ErrorProfile& limit = test.limit();
    const bool may_pass_as_ties = test.noise() > 0 && !ties_.empty();
    result.resolution = may_pass_as_ties ? limit.norm : std::min(result.resolution, limit.norm);
    if (result.wrong > 0) return;
    const auto check = [&](double found, double most, const std::string& words) {
      if (std::abs(found) > most && result.overall_fault.empty())
        result.overall_fault = text("{}, where honest rounding gives at most {:.2g}", words, most);
      if (std::abs(found) > most) result.excess = std::max(result.excess, std::abs(found) / most);
    };
    check(error.gain, limit.gain,
          text("the elements are too {} by {:.2g} of themselves on average", error.gain > 0 ? "large" : "small",
               std::abs(error.gain)));
    check(error.offset, limit.offset,
          text("the elements are too {} by {:.2g} of their size on average", error.offset > 0 ? "high" : "low",
               std::abs(error.offset)));
    check(error.norm, limit.norm, text("its relative error is {:.2g}", error.norm));
  }

  // The share of an error's norm from which on a common factor is most of it.
  static constexpr double kRescaledFrom = 0.95;
  // Some factor explains the error of a few elements, whatever its cause.
  static constexpr int64_t kLeastCountToRescale = 8;

  const Expectation& expected_;
  Tensor actual_;
  Tensor reference_;
  Tensors samples_;
  Tensors ties_;
  Tensor differs_;  // For integers and strings, which doubles do not hold exactly.
  Tensor is_tied_;
  double size_;
  bool is_real_ = false;
  double least_error_ = 0;  // The part of `absolute_` that the samples do not show.
  double absolute_ = 0;
  double relative_ = 0;
};

}  // namespace

Measurement measure(const Value& actual, const Expectation& expected) {
  return Scale(actual, expected).measure(actual);
}

}  // namespace rushlight::parity
