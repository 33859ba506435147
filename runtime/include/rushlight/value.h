#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rushlight/element_type.h"
#include "rushlight/error.h"

namespace RUSHLIGHT_API rushlight {

using Names = std::vector<std::string>;

/// A tensor of strings, in row-major order.
struct Strings {
  Ints shape;
  std::vector<std::string> items;
};

struct Sequence;
struct Map;

/// Anything that flows along an edge of a graph. Copies are cheap and share their contents.
/// An optional that holds something is that thing; an empty one, like an omitted input, is none.
class Value {
 public:
  Value() = default;
  Value(Tensor tensor);
  Value(Strings strings);
  Value(Sequence sequence);
  Value(Map map);

  bool is_none() const { return content_.index() == 0; }
  bool is_tensor() const { return std::holds_alternative<Tensor>(content_); }
  bool is_strings() const { return std::holds_alternative<Shared<Strings>>(content_); }
  bool is_sequence() const { return std::holds_alternative<Shared<Sequence>>(content_); }
  bool is_map() const { return std::holds_alternative<Shared<Map>>(content_); }

  /// Each of these throws if the value is of another kind.
  const Tensor& tensor() const {
    if (const auto* held = std::get_if<Tensor>(&content_)) [[likely]] {
      return *held;
    }
    fail_expecting("a numeric tensor");
  }
  const Strings& strings() const;
  const Sequence& sequence() const;
  const Map& map() const;
  /// Copies the sequence first if another value shares it.
  Sequence& sequence_to_edit();

  /// Of a numeric or string tensor.
  at::IntArrayRef shape() const;
  /// kUndefined unless this is a numeric or string tensor.
  ElementType element_type() const;

 private:
  template <class T>
  using Shared = std::shared_ptr<T>;

  [[noreturn]] void fail_expecting(std::string_view kind) const;

  std::variant<std::monostate, Tensor, Shared<Strings>, Shared<Sequence>, Shared<Map>> content_;
};

struct Sequence {
  std::vector<Value> items;
};

/// Two tensors of rank 1 and equal length.
struct Map {
  Value keys;
  Value values;
};

/// One axis of a declared shape: a fixed size, a symbol, or neither.
struct Dimension {
  std::optional<int64_t> size;
  std::string symbol;
  std::string denotation;
};

/// The declared type of a value.
struct Type {
  enum class Kind : uint8_t { kUnknown, kTensor, kSparseTensor, kSequence, kMap, kOptional, kOpaque };

  Kind kind = Kind::kUnknown;
  ElementType element = ElementType::kUndefined;  ///< Of a tensor, or of a map's keys.
  std::optional<std::vector<Dimension>> shape;    ///< Absent if the rank is unknown.
  std::vector<Type> inner;                        ///< At most one: what a sequence, map or optional holds.
  std::string denotation;
  std::string opaque_domain;
  std::string opaque_name;

  static Type tensor(ElementType element, at::IntArrayRef shape);
  static Type of(const Value& value);
};

/// Throws unless the value has the declared kind, element type, rank and fixed dimensions.
void check_type(const Value& value, const Type& declared);

/// Spellings such as "[2,3]", "float[batch,3]" and "sequence(int64[2])".
std::string describe(at::IntArrayRef shape);
std::string describe(const Type& type);
std::string describe(const Value& value);

/// The elements of a tensor of any shape, read on the host.
Ints to_ints(const Tensor& tensor);
std::vector<double> to_doubles(const Tensor& tensor);
/// The only element of a tensor.
int64_t to_int(const Tensor& tensor);
double to_double(const Tensor& tensor);

/// The value with 1 for true in its bool tensors. Other libraries take any byte but 0 for true, and kernels do not.
Value with_proper_bools(const Value& value);
/// The value with its float16, bfloat16 and float tensors as doubles.
Value widen_to_float64(const Value& value);

/// Host tensors of rank 1 and 0.
Tensor int_tensor(at::IntArrayRef values);
Tensor int_scalar(int64_t value);

}  // namespace RUSHLIGHT_API rushlight
