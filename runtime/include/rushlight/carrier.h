#pragma once

#include <span>

#include "rushlight/registry.h"

namespace RUSHLIGHT_API rushlight {

/// Converts values of one element type to the type that carries them, and back.
class Carrier {
 public:
  /// `values` are all that will be encoded. They have one element type.
  Carrier(Carry modes, std::span<const Value> values);

  static bool is_needed(Carry modes, const Value& value);
  Tensor encode(const Value& value) const;
  Value decode(const Tensor& tensor) const;

 private:
  ElementType type_;
  Carry mode_;
  Names sorted_strings_;
};

/// Carries the node's input `anchor`, and the inputs and outputs that its schema gives the same type.
Kernel with_carrier(Kernel kernel, const Node& node, Carry modes, size_t anchor);

}  // namespace RUSHLIGHT_API rushlight
