#include "toolkit/parity/measure.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "rushlight/display.h"
#include "rushlight/memory.h"

namespace rushlight::parity {
namespace {

using Values = std::vector<Value>;

// Masks use numbers near the largest float for minus infinity. Those say nothing about a tensor's scale.
constexpr double kMaskedFrom = 1e30;

// The tensors in a value. A map has no order, so its entries are sorted.
void collect_leaves(const Value& value, Values& leaves, Names* keys = nullptr) {
  if (value.is_sequence()) {
    for (const Value& item : value.sequence().items) collect_leaves(item, leaves, keys);
  } else if (value.is_map()) {
    const Map& map = value.map();
    const Carrier values(Carry::kBits, {&map.values, 1});
    const Tensor order = Carrier(Carry::kOrder, {&map.keys, 1}).encode(map.keys).argsort();
    leaves.push_back(values.decode(values.encode(map.values).take(order)));
    const Ints numbers = map.keys.is_tensor() ? to_ints(map.keys.tensor()) : Ints{};
    for (const size_t i : keys ? to_ints(order) : Ints{})
      keys->push_back(map.keys.is_strings() ? map.keys.strings().items[i] : std::to_string(numbers[i]));
  } else if (!value.is_none()) {
    leaves.push_back(value);
  }
}

Values leaves_of(const Value& value) {
  Values leaves;
  collect_leaves(value, leaves);
  return leaves;
}

// All elements of a value in one vector, of doubles or of integers. A string stands as its hash.
Tensor numbers_of(const Value& value, at::ScalarType dtype) {
  Tensors parts;
  for (const Value& leaf : leaves_of(value)) {
    if (leaf.is_strings()) {
      Ints hashes;
      for (const std::string& item : leaf.strings().items)
        hashes.push_back(static_cast<int64_t>(std::hash<std::string>{}(item)));
      parts.push_back(int_tensor(hashes).to(dtype));
      continue;
    }
    const Tensor x = leaf.tensor().is_complex() ? at::view_as_real(leaf.tensor()) : leaf.tensor();
    const bool is_pooled = rushlight::is_real(x.scalar_type()) && x.scalar_type() != dtype;
    parts.push_back((is_pooled ? allocate(x.sizes(), dtype).copy_(x) : convert(x, dtype).contiguous()).view({-1}));
  }
  if (parts.empty()) return at::empty({0}, dtype);
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

std::span<const double> span_of(const Tensor& doubles) {
  return {doubles.const_data_ptr<double>(), static_cast<size_t>(doubles.numel())};
}

Tensors alike(const Values& values, const Value& reference, at::ScalarType dtype) {
  const std::string layout = values.empty() ? "" : layout_of(reference);
  Tensors numbers;
  for (const Value& value : values) {
    if (layout_of(value) == layout) numbers.push_back(numbers_of(value, dtype));
  }
  return numbers;
}

bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

Distance distance_of(std::span<const double> actual, std::span<const double> expected, at::ScalarType held_in) {
  const double epsilon = epsilon_of(held_in);
  const double smallest = 4 / largest_of(held_in);
  Distance distance;
  double errors = 0;
  double product = 0;
  double actual_squares = 0;
  double expected_squares = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]);
    if (!std::isfinite(error)) {
      if (!is_same(actual[i], expected[i])) distance.absolute = distance.ulps = errors = HUGE_VAL;
      continue;
    }
    const double binade = std::bit_cast<double>(std::bit_cast<uint64_t>(expected[i]) & 0x7FF0000000000000U);
    distance.absolute = std::max(distance.absolute, error);
    distance.ulps = std::max(distance.ulps, error / (std::max(binade, smallest) * epsilon));
    errors += error * error;
    product += actual[i] * expected[i];
    actual_squares += actual[i] * actual[i];
    expected_squares += expected[i] * expected[i];
  }
  if (errors == 0) return distance;
  distance.relative = std::sqrt(errors / (expected_squares > 0 ? expected_squares : std::max(actual_squares, DBL_MIN)));
  distance.cosine = product == 0 ? 0 : product / std::sqrt(actual_squares) / std::sqrt(expected_squares);
  return distance;
}

double spread_among(std::span<const double> reference, const Tensors& samples, double unit) {
  double spread = 0;
  for (const Tensor& sample : samples) {
    const double* drawn = sample.const_data_ptr<double>();
    for (size_t i = 0; i < reference.size(); ++i) {
      const double beyond = std::abs(drawn[i] - reference[i]) - kMargin / 2 * unit * std::abs(reference[i]);
      if (beyond > spread && std::isfinite(beyond)) spread = beyond;
    }
  }
  return spread;
}

std::string describe_element(const Value& actual, const Value& expected, int64_t flat, double got, double wanted) {
  if (actual.element_type() == ElementType::kUndefined || (actual.is_tensor() && actual.tensor().is_complex()))
    return text("number {} is {:.9g}, expected {:.9g}", flat, got, wanted);
  const auto spell = [&](const Value& value, double number) {
    if (value.is_strings()) return "\"" + value.strings().items[static_cast<size_t>(flat)] + "\"";
    return is_integer(value.tensor().scalar_type()) ? preview(value.tensor().flatten()[flat]) : text("{:.9g}", number);
  };
  return text("{} is {}, expected {}", position_of(flat, actual.shape()), spell(actual, got), spell(expected, wanted));
}

// Judges the elements one by one, once what they share is known.
class Scale {
 public:
  Scale(const Value& actual, const Expectation& expected)
      : expected_(expected),
        actual_(numbers_of(actual, at::kDouble)),
        reference_(numbers_of(expected.reference, at::kDouble)),
        samples_(alike(expected.samples, expected.reference, at::kDouble)),
        largest_(largest_of(expected.held_in)) {
    const ElementType type = leaf_type(actual);
    const bool is_numeric = type != ElementType::kString && type != ElementType::kUndefined;
    is_real_ = is_numeric && (rushlight::is_real(dtype_of(type)) || c10::isComplexType(dtype_of(type)));
    if (!is_real_ && !(is_numeric && c10::isFloatingType(dtype_of(type))))
      differs_ = numbers_of(actual, at::kLong) != numbers_of(expected.reference, at::kLong);
    ties_ = alike(expected.ties, expected.reference, at::kDouble);
    if (!ties_.empty() || !is_real_) ties_.insert(ties_.end(), samples_.begin(), samples_.end());
    for (const double number : span_of(reference_)) {
      if (std::abs(number) < std::min(kMaskedFrom, largest_)) size_ = std::max(size_, std::abs(number));
    }
    choose_bound(is_numeric && type != ElementType::kBool);
  }

  Measurement measure(const Value& actual) const {
    const auto got = span_of(actual_);
    const auto wanted = span_of(reference_);
    const bool* differs = differs_.defined() ? differs_.const_data_ptr<bool>() : nullptr;
    Measurement result{.distance = distance_of(got, wanted, expected_.held_in), .count = std::ssize(got)};
    if (size_ > 0 && !expected_.fixed) result.looseness = absolute_ / size_;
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
      result.worst_element =
          describe_element(actual, expected_.reference, static_cast<int64_t>(worst), got[worst], wanted[worst]);
    return result;
  }

 private:
  void choose_bound(bool has_distances) {
    using Kind = Arithmetic::Kind;
    const Arithmetic& arithmetic = expected_.arithmetic;
    if (expected_.fixed && has_distances) {
      std::tie(absolute_, relative_) = *expected_.fixed;
    } else if (is_real_) {
      const double unit = arithmetic.unit(expected_.held_in);
      double shared =
          arithmetic.jumps && arithmetic.kind == Kind::kExact ? 0 : spread_among(span_of(reference_), samples_, unit);
      if (arithmetic.kind >= Kind::kSum)
        shared += epsilon_of(expected_.held_in) * std::max(size_, arithmetic.kind == Kind::kActivation ? 1.0 : 0.0);
      // Runtimes may flush the smallest floats to zero; float16 only rounds them.
      absolute_ = kMargin * shared + (expected_.held_in == at::kHalf ? 0x1p-24 : 4 / largest_);
      relative_ = kMargin * unit;
    } else if (expected_.follows_a_tie && has_distances) {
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

  // For an element that is out of its bound: 0 if there is an honest way to it.
  double second_opinion(size_t i, double excess, Measurement& result) const {
    const double got = span_of(actual_)[i];
    const double wanted = span_of(reference_)[i];
    // Converters to float16 replace a constant that is out of range by 65504 or by 10000.
    const bool overflows = is_real_ && std::isfinite(wanted) && std::abs(wanted) * (1 + relative_) > largest_ &&
                           got * wanted > 0 && std::abs(got) >= largest_ / 8;
    const bool is_on_an_edge = !std::isfinite(got - wanted) && std::ranges::any_of(samples_, [&](const Tensor& sample) {
      const double drawn = span_of(sample)[i];
      return std::isfinite(got) ? excess_of(got, drawn, false) <= 1 : is_same(drawn, got);
    });
    if (overflows || is_on_an_edge) return 0;
    double low = wanted;
    double high = wanted;
    for (const Tensor& tie : ties_)
      std::tie(low, high) = std::pair(std::min(low, span_of(tie)[i]), std::max(high, span_of(tie)[i]));
    if (low < high && !expected_.fixed && excess_of(got, std::clamp(got, low, high), false) <= 1) {
      ++result.ties;
      return 0;
    }
    ++result.wrong;
    result.new_nans += std::isnan(got) ? 1 : 0;
    result.new_infinities += std::isinf(got) && std::isfinite(wanted) ? 1 : 0;
    return excess;
  }

  const Expectation& expected_;
  Tensor actual_;
  Tensor reference_;
  Tensors samples_;
  Tensors ties_;
  Tensor differs_;  // For integers and strings, which doubles do not hold exactly.
  double largest_;
  bool is_real_ = false;
  double size_ = 0;
  double absolute_ = 0;
  double relative_ = 0;
};

}  // namespace

std::string layout_of(const Value& value) {
  if (value.is_none()) return "none";
  if (value.is_tensor() || value.is_strings()) return describe(value.shape());
  Values leaves;
  Names keys;
  collect_leaves(value, leaves, &keys);
  return text("{}({}){}", value.is_map() ? "map" : "sequence", join(leaves, ",", layout_of), join(keys));
}

ElementType leaf_type(const Value& value) {
  if (value.is_map()) return value.map().values.element_type();
  if (!value.is_sequence()) return value.element_type();
  return value.sequence().items.empty() ? ElementType::kUndefined : leaf_type(value.sequence().items[0]);
}

Value converted_like(const Value& value, const Value& like) {
  const ElementType type = leaf_type(like);
  if (type == ElementType::kUndefined || type == ElementType::kString || type == leaf_type(value)) return value;
  if (value.is_map()) return Map{value.map().keys, converted_like(value.map().values, like)};
  if (!value.is_sequence()) return value.is_tensor() ? convert(value.tensor(), dtype_of(type)) : value;
  Sequence converted;
  for (const Value& item : value.sequence().items) converted.items.push_back(converted_like(item, like));
  return converted;
}

Measurement measure(const Value& actual, const Expectation& expected) {
  return Scale(actual, expected).measure(actual);
}

Distance distance_between(const Value& actual, const Value& expected, at::ScalarType held_in) {
  const Tensor got = numbers_of(actual, at::kDouble);
  const Tensor wanted = numbers_of(expected, at::kDouble);
  if (layout_of(actual) != layout_of(expected) || got.numel() != wanted.numel())
    return {HUGE_VAL, HUGE_VAL, HUGE_VAL, 0};
  return distance_of(span_of(got), span_of(wanted), held_in);
}

double spread_of(const Value& reference, const Values& samples, double unit) {
  return spread_among(span_of(numbers_of(reference, at::kDouble)), alike(samples, reference, at::kDouble), unit);
}

bool loses_numbers(const Value& actual, const Value& expected) {
  if (!is_real(actual) || !is_real(expected) || actual.shape() != expected.shape()) return false;
  return !std::isfinite(actual.tensor().sum().item<double>()) &&
         (expected.tensor().isfinite() & ~actual.tensor().isfinite()).any().item<bool>();
}

bool has_nan(const Value& value) { return is_real(value) && value.tensor().isnan().any().item<bool>(); }

}  // namespace rushlight::parity
