// JSON literals as values.
#include <ATen/ATen.h>
#include <re2/re2.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>
#include <map>

#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Json = nlohmann::ordered_json;
using Leaves = std::vector<const Json*>;

constexpr size_t kMaxRank = 64;

void collect_leaves(const Json& json, at::IntArrayRef shape, Leaves& leaves) {
  require(shape.empty() ? !json.is_structured() : json.is_array() && std::ssize(json) == shape[0],
          "the lists are ragged");
  if (shape.empty()) {
    leaves.push_back(&json);
    return;
  }
  for (const Json& item : json) collect_leaves(item, shape.slice(1), leaves);
}

ElementType natural_type(const Leaves& leaves) {
  if (leaves.empty()) return ElementType::kFloat;
  if (leaves[0]->is_string()) return ElementType::kString;
  if (leaves[0]->is_boolean()) return ElementType::kBool;
  return std::ranges::all_of(leaves, &Json::is_number_integer) ? ElementType::kInt64 : ElementType::kFloat;
}

// JSON has no spelling of its own for these.
double real_of(const Json& leaf) {
  if (leaf.is_number()) return leaf.get<double>();
  if (leaf.is_boolean()) return leaf.get<bool>() ? 1 : 0;
  if (leaf.is_null() || leaf == "nan") return std::numeric_limits<double>::quiet_NaN();
  require(leaf == "inf" || leaf == "-inf", "{} is not a number", leaf.dump());
  return leaf == "inf" ? HUGE_VAL : -HUGE_VAL;
}

Value tensor_of(const Leaves& leaves, const Ints& shape, ElementType type) {
  if (type == ElementType::kUndefined) type = natural_type(leaves);
  if (type == ElementType::kString) {
    Strings strings{.shape = shape};
    for (const Json* leaf : leaves) {
      require(leaf->is_string(), "{} is not a string", leaf->dump());
      strings.items.push_back(leaf->get<std::string>());
    }
    return strings;
  }
  if (std::ranges::all_of(leaves, &Json::is_number_integer)) {
    Ints integers;
    for (const Json* leaf : leaves) integers.push_back(leaf->get<int64_t>());
    const bool all_unsigned = std::ranges::all_of(leaves, &Json::is_number_unsigned);
    return convert_exactly(int_tensor(integers).view(all_unsigned ? at::kUInt64 : at::kLong).view(shape), type);
  }
  std::vector<double> reals;
  for (const Json* leaf : leaves) reals.push_back(real_of(*leaf));
  return convert_exactly(at::tensor(reals, at::kDouble).view(shape), type);
}

Value value_of(const Json& json, const Type& declared);

Value map_of(const Json& json, const Type& declared, const Type& inner) {
  require(json.is_object(), "a map is written as an object");
  Json keys = Json::array();
  Json values = Json::array();
  for (const auto& [key, value] : json.items()) {
    require(!value.is_structured(), "the values of a map are single numbers or strings");
    keys.push_back(declared.element == ElementType::kString ? Json(key) : Json(Json::parse(key).get<int64_t>()));
    values.push_back(value);
  }
  return Map{value_of(keys, {.element = declared.element}), value_of(values, {.element = inner.element})};
}

Value value_of(const Json& json, const Type& declared) {
  const Type inner = declared.inner.empty() ? Type{} : declared.inner[0];
  if (declared.kind == Type::Kind::kOptional) return json.is_null() ? Value{} : value_of(json, inner);
  if (declared.kind == Type::Kind::kMap) return map_of(json, declared, inner);
  if (declared.kind == Type::Kind::kSequence) {
    require(json.is_array(), "a sequence is written as a list");
    Sequence sequence;
    for (const Json& item : json) sequence.items.push_back(value_of(item, inner));
    return sequence;
  }
  Ints shape;
  for (const Json* level = &json; level && level->is_array(); level = level->empty() ? nullptr : &level->front()) {
    require(shape.size() < kMaxRank, "the lists nest more than {} deep", kMaxRank);
    shape.push_back(std::ssize(*level));
  }
  Leaves leaves;
  collect_leaves(json, shape, leaves);
  return tensor_of(leaves, shape, declared.element);
}

// Python's json module writes NaN and Infinity bare, which is not JSON.
std::string with_quoted_non_finites(std::string_view literal) {
  static const RE2 kNext(R"(((?:"(?:[^"\\]|\\.)*"|[^"])*?)(NaN|Infinity|-Infinity))", RE2::Latin1);
  static const std::map<std::string_view, std::string_view> kSpellings{
      {"NaN", "nan"}, {"Infinity", "inf"}, {"-Infinity", "-inf"}};
  std::string result;
  for (std::string_view before, word; RE2::Consume(&literal, kNext, &before, &word);)
    result += text(R"({}"{}")", before, kSpellings.at(word));
  return result.append(literal);
}

}  // namespace

Value parse_literal(std::string_view literal, const Type& declared) {
  try {
    const bool is_text = declared.element == ElementType::kString && declared.inner.empty();
    return value_of(Json::parse(is_text ? std::string(literal) : with_quoted_non_finites(literal)), declared);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();  // It starts with the library's own code in brackets.
    fail("not valid JSON: {}", cause.substr(cause.find("] ") + 2));
  }
}

}  // namespace rushlight
