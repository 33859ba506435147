#include "toolkit/parity/numbers.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cfloat>

#include "rushlight/carrier.h"
#include "rushlight/display.h"
#include "rushlight/memory.h"
#include "support/text.h"

namespace rushlight::parity {
namespace {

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

Tensors numbers_of_alike(const Values& values, const Value& reference) {
  const std::string layout = values.empty() ? "" : layout_of(reference);
  Tensors numbers;
  for (const Value& value : values) {
    if (layout_of(value) == layout) numbers.push_back(numbers_of(value));
  }
  return numbers;
}

Distance distance_of(std::span<const double> actual, std::span<const double> expected, const Format& held_in) {
  const double epsilon = held_in.epsilon;
  const double smallest = 4 / held_in.largest;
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

Distance distance_between(const Value& actual, const Value& expected, const Format& held_in) {
  const Tensor got = numbers_of(actual);
  const Tensor wanted = numbers_of(expected);
  if (layout_of(actual) != layout_of(expected) || got.numel() != wanted.numel())
    return {HUGE_VAL, HUGE_VAL, HUGE_VAL, 0};
  return distance_of(span_of(got), span_of(wanted), held_in);
}

Value agreed(const std::string& name, const Value& first, const Value& second) {
  require(describe(first) == describe(second) && distance_between(first, second).absolute == 0,
          "the suspect gave two values for '{}', which differ", name);
  return first;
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

double size_of(std::span<const double> numbers, const Format& held_in) {
  const double masked_from = std::min(kMaskedFrom, held_in.largest);
  double size = 0;
  for (const double number : numbers) {
    if (std::abs(number) < masked_from) size = std::max(size, std::abs(number));
  }
  return size;
}

std::optional<int64_t> first_lost_number(const Value& actual, const Value& expected) {
  if (!is_real(leaf_type(actual)) || layout_of(actual) != layout_of(expected)) return std::nullopt;
  if (actual.is_tensor() && std::isfinite(actual.tensor().sum().item<double>())) return std::nullopt;
  const Tensor is_lost = numbers_of(expected).isfinite() & ~numbers_of(actual).isfinite();
  return is_lost.any().item<bool>() ? std::optional(is_lost.to(at::kByte).argmax().item<int64_t>()) : std::nullopt;
}

std::string describe_element(const Value& actual, const Value& expected, int64_t flat) {
  const auto got = numbers_of(actual)[flat].item<double>();
  const auto wanted = numbers_of(expected)[flat].item<double>();
  if (actual.element_type() == ElementType::kUndefined || (actual.is_tensor() && actual.tensor().is_complex()))
    return text("number {} is {:.9g}, expected {:.9g}", flat, got, wanted);
  const auto spell = [&](const Value& value, double number) {
    if (value.is_strings()) return "\"" + value.strings().items[static_cast<size_t>(flat)] + "\"";
    return is_integer(value.tensor().scalar_type()) ? preview(value.tensor().flatten()[flat]) : text("{:.9g}", number);
  };
  return text("{} is {}, expected {}", position_of(flat, actual.shape()), spell(actual, got), spell(expected, wanted));
}

}  // namespace rushlight::parity
