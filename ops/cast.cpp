#include "ops/cast.h"

#include <array>
#include <charconv>
#include <cmath>

#include "ops/families.h"

namespace rushlight::ops {
namespace {

// The shortest plain decimal that reads back as the same number.
template <class Real>
std::string spell(Real value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "INF" : "-INF";
  std::array<char, 400> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed).ptr};
}

Strings to_strings(const Tensor& x) {
  Strings result{.shape = x.sizes().vec()};
  const at::ScalarType dtype = x.scalar_type();
  if (is_integer(dtype) || dtype == at::kBool) {
    for (const int64_t value : to_ints(x)) {
      result.items.push_back(is_unsigned(dtype) ? std::to_string(static_cast<uint64_t>(value)) : std::to_string(value));
    }
  } else {
    for (const double value : to_doubles(x)) {
      result.items.push_back(dtype == at::kDouble ? spell(value) : spell(static_cast<float>(value)));
    }
  }
  return result;
}

template <class Number>
std::optional<Number> parse(std::string_view item) {
  while (item.starts_with(' ')) item.remove_prefix(1);
  while (item.ends_with(' ')) item.remove_suffix(1);
  if (item.starts_with('+')) item.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(item.begin(), item.end(), number);
  if (end != item.end() || item.empty()) return std::nullopt;
  if (error == std::errc{}) return number;
  // Out of range: from_chars leaves the choice of infinity or zero to its caller.
  if constexpr (std::is_floating_point_v<Number>) return std::strtod(std::string(item).c_str(), nullptr);
  return std::nullopt;
}

double parse_real(const std::string& item) {
  const auto number = parse<double>(item);
  if (!number) fail("'{}' is not a number", item);
  return *number;
}

int64_t parse_integer(const std::string& item) {
  if (const auto number = parse<int64_t>(item)) return *number;
  if (const auto number = parse<uint64_t>(item)) return static_cast<int64_t>(*number);
  const double real = parse_real(item);
  require(std::abs(real) < 0x1p63, "'{}' does not fit an integer", item);
  return static_cast<int64_t>(real);
}

Tensor from_strings(const Strings& strings, at::ScalarType dtype) {
  Ints integers;
  Doubles reals;
  for (const std::string& item : strings.items) {
    is_integer(dtype) ? integers.push_back(parse_integer(item)) : reals.push_back(parse_real(item));
  }
  return (is_integer(dtype) ? int_tensor(integers) : double_tensor(reals)).view(strings.shape);
}

Narrowing narrowing_of(const Node& node) {
  Narrowing narrowing{.saturate = node.attr<int64_t>("saturate", 1) != 0};
  if (node.attributes.contains("round_mode")) {
    narrowing.exponent_rounding = static_cast<Narrowing::Round>(node.choice("round_mode", {"up", "down", "nearest"}));
  }
  return narrowing;
}

ElementType target_type(const Node& node) {
  if (node.opset >= 6) return element_type_from_number(node.attr<int64_t>("to"));
  const auto type = element_type_from_name(node.attr<std::string>("to"));
  if (!type) fail("'{}' is not an element type", node.attr<std::string>("to"));
  return *type;
}

Kernel cast_to(const Node& node) {
  return [to = target_type(node), narrowing = narrowing_of(node)](const Value& x) { return cast(x, to, narrowing); };
}

Kernel cast_like(const Node& node) {
  return [narrowing = narrowing_of(node)](const Value& x, const Value& like) {
    return cast(x, like.element_type(), narrowing);
  };
}

Kernel bit_cast(const Node& node) {
  return [to = dtype_of(target_type(node))](const Tensor& x) {
    require(bit_width(to) == bit_width(x.scalar_type()), "{} has another width than the input", name_of(to));
    if (to == at::kBool) return x.view(at::kByte) != 0;
    if (bit_width(to) >= 8) return x.view(to);
    const Tensor codes = x.view(at::kByte).bitwise_and((1 << bit_width(to)) - 1);
    return is_integer(to) ? convert(codes, to) : codes.view(to);
  };
}

}  // namespace

Value cast(const Value& value, ElementType to, Narrowing narrowing) {
  if (value.element_type() == to) return value;
  if (to == ElementType::kString) return to_strings(value.tensor());
  const at::ScalarType dtype = dtype_of(to);
  return convert(value.is_strings() ? from_strings(value.strings(), dtype) : value.tensor(), dtype, narrowing);
}

void add_cast_ops(Registry& ops) {
  ops.add("BitCast", 26, bit_cast);
  ops.add("Cast", 1, cast_to);
  ops.add("CastLike", 15, cast_like);
}

}  // namespace rushlight::ops
