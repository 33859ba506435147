#include "rushlight/display.h"

#include <ATen/ATen.h>

#include <functional>

#include "support/text.h"

namespace rushlight {
namespace {

using Spell = std::function<std::string(int64_t)>;

// A list with more than `shown` items keeps only its ends.
std::string abridged(int64_t size, int64_t shown, const Spell& item) {
  Names parts;
  for (int64_t i = 0; i < size; ++i) {
    if (size > shown && i == shown / 2) {
      parts.emplace_back("...");
      i = size - shown / 2;
    }
    parts.push_back(item(i));
  }
  return join(parts);
}

std::string nested(at::IntArrayRef shape, int64_t offset, int64_t budget, const Spell& element) {
  if (shape.empty()) return element(offset);
  if (budget <= 1 && element_count(shape) > 1) return "[...]";
  const int64_t stride = element_count(shape.slice(1));
  const int64_t shown = stride <= 1 ? std::max<int64_t>(budget, 4) : std::max<int64_t>(budget / stride, 2);
  const int64_t each = budget / std::max<int64_t>(std::min(shape[0], shown), 1);
  return "[" +
         abridged(shape[0], shown,
                  [&](int64_t i) { return nested(shape.slice(1), offset * shape[0] + i, each, element); }) +
         "]";
}

Spell speller(const Value& value) {
  if (value.is_strings())
    return [value](int64_t i) { return "\"" + printable(value.strings().items[static_cast<size_t>(i)]) + "\""; };
  return [flat = value.tensor().flatten()](int64_t i) {
    const Tensor element = flat[i];
    const at::ScalarType dtype = element.scalar_type();
    if (dtype == at::kBool) return text("{}", element.item<bool>());
    if (is_unsigned(dtype)) return text("{}", static_cast<uint64_t>(to_int(element)));
    if (is_integer(dtype)) return text("{}", to_int(element));
    if (element.is_complex()) return text("{:.6g}{:+.6g}i", to_double(at::real(element)), to_double(at::imag(element)));
    return text("{:.6g}", to_double(element));
  };
}

}  // namespace

std::string preview(const Value& value) {
  constexpr int64_t kShownElements = 16;
  constexpr int64_t kShownItems = 4;
  if (value.is_none()) return "none";
  if (value.is_sequence()) {
    const auto& items = value.sequence().items;
    return "(" +
           abridged(std::ssize(items), kShownItems, [&](int64_t i) { return preview(items[static_cast<size_t>(i)]); }) +
           ")";
  }
  if (!value.is_map()) return nested(value.shape(), 0, kShownElements, speller(value));
  const Spell key = speller(value.map().keys);
  const Spell item = speller(value.map().values);
  return "{" +
         abridged(value.map().keys.shape()[0], kShownElements, [&](int64_t i) { return key(i) + ": " + item(i); }) +
         "}";
}

std::string statistics(const Value& value) {
  if (!value.is_tensor() || value.tensor().numel() == 0 || value.tensor().is_complex()) return "";
  const Tensor x = convert(value.tensor(), at::kDouble);
  const Tensor nan = x.isnan();
  const auto nans = nan.sum().item<int64_t>();
  if (nans == x.numel()) return text("nan {}", nans);
  return text("min {:.6g} max {:.6g} nan {}", x.masked_fill(nan, HUGE_VAL).min().item<double>(),
              x.masked_fill(nan, -HUGE_VAL).max().item<double>(), nans);
}

std::string position_of(int64_t flat, at::IntArrayRef shape) {
  Ints position(shape.size());
  for (size_t i = shape.size(); i-- > 0; flat /= shape[i]) position[i] = flat % shape[i];
  return describe(position);
}

std::string printable(std::string_view raw) {
  std::string safe;
  for (size_t i = 0; i < raw.size(); ++i) {
    const auto byte = static_cast<unsigned char>(raw[i]);
    const auto next = static_cast<unsigned char>(i + 1 < raw.size() ? raw[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // The C1 controls.
      safe += text("\\u{:04x}", static_cast<unsigned char>(raw[++i]));
    } else if (byte < 0x20 || byte == 0x7F) {
      safe += byte == '\n' ? "\\n" : text("\\x{:02x}", byte);
    } else {
      safe += raw[i];
    }
  }
  return safe;
}

}  // namespace rushlight
