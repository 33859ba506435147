// Declared types: deriving, spelling and checking them.
#include <algorithm>

#include "rushlight/value.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Kind = Type::Kind;

bool has_element(const Value& value, ElementType declared) {
  return declared == ElementType::kUndefined || declared == value.element_type();
}

bool has_shape(at::IntArrayRef shape, const std::vector<Dimension>& declared) {
  // Some exporters write -1 or 0 for a size that is free.
  return std::ranges::equal(shape, declared, [](int64_t size, const Dimension& dimension) {
    return !dimension.size || *dimension.size <= 0 || *dimension.size == size;
  });
}

bool conforms(const Value& value, const Type& declared) {
  const auto is_inner = [&](const Value& item) { return declared.inner.empty() || conforms(item, declared.inner[0]); };
  switch (declared.kind) {
    case Kind::kTensor:
    case Kind::kSparseTensor:
      return value.element_type() != ElementType::kUndefined && has_element(value, declared.element) &&
             (!declared.shape || has_shape(value.shape(), *declared.shape));
    case Kind::kSequence:
      // Files declare one shape for sequences whose items differ, so only the element type counts.
      return value.is_sequence() && std::ranges::all_of(value.sequence().items, [&](const Value& item) {
               const bool of_tensors = !declared.inner.empty() && declared.inner[0].kind == Kind::kTensor;
               return of_tensors ? has_element(item, declared.inner[0].element) : is_inner(item);
             });
    case Kind::kMap:
      return value.is_map() && has_element(value.map().keys, declared.element) &&
             (declared.inner.empty() || has_element(value.map().values, declared.inner[0].element));
    case Kind::kOptional: return value.is_none() || is_inner(value);
    default: return true;
  }
}

std::string describe(const Dimension& dimension) {
  if (dimension.size) return std::to_string(*dimension.size);
  return dimension.symbol.empty() ? "?" : dimension.symbol;
}

}  // namespace

Type Type::tensor(ElementType element, at::IntArrayRef shape) {
  std::vector<Dimension> dimensions;
  for (const int64_t size : shape) dimensions.push_back({.size = size});
  return {.kind = Kind::kTensor, .element = element, .shape = std::move(dimensions)};
}

Type Type::of(const Value& value) {
  if (value.is_none()) return {.kind = Kind::kOptional};
  if (value.is_map()) {
    const Map& map = value.map();
    return {.kind = Kind::kMap, .element = map.keys.element_type(), .inner = {tensor(map.values.element_type(), {})}};
  }
  if (!value.is_sequence()) return tensor(value.element_type(), value.shape());
  Type type{.kind = Kind::kSequence};
  if (const auto& items = value.sequence().items; !items.empty()) {
    type.inner = {of(items.front())};
    type.inner[0].shape.reset();
  }
  return type;
}

void check_type(const Value& value, const Type& declared) {
  if (!conforms(value, declared)) fail("the model declares {}, but got {}", describe(declared), describe(value));
}

std::string describe(at::IntArrayRef shape) { return "[" + join(shape, ",") + "]"; }

std::string describe(const Type& type) {
  const std::string inner = type.inner.empty() ? "?" : describe(type.inner[0]);
  switch (type.kind) {
    case Kind::kTensor:
    case Kind::kSparseTensor: {
      const auto spell = [](const Dimension& dimension) { return describe(dimension); };
      return text("{}[{}]", name_of(type.element), type.shape ? join(*type.shape, ",", spell) : "...");
    }
    case Kind::kSequence: return text("sequence({})", inner);
    case Kind::kMap: return text("map({}, {})", name_of(type.element), inner);
    case Kind::kOptional: return text("optional({})", inner);
    case Kind::kOpaque: return text("opaque({})", type.opaque_name);
    default: return "?";
  }
}

std::string describe(const Value& value) {
  if (value.is_none()) return "none";
  if (value.is_sequence()) return text("{} of {}", describe(Type::of(value)), value.sequence().items.size());
  return describe(Type::of(value));
}

}  // namespace rushlight
