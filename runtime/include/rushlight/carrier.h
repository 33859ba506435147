#pragma once

#include <span>

#include "rushlight/kernel.h"

namespace RUSHLIGHT_API rushlight {

/// How values of a type that ATen lacks kernels for pass through a kernel written for ordinary types.
enum class Carry : uint8_t {
  kNothing = 0,
  /// As signed integers of the same width; strings as their ranks. For moving data and for wrapping arithmetic.
  kBits = 1,
  /// As kBits, but unsigned integers keep their order instead of their bits.
  kOrder = 2,
  /// float16 and bfloat16 as float, so that the result is rounded once.
  kHalfAsFloat = 4,
  /// Integers as double; the result is truncated.
  kIntegerAsDouble = 8,
};

constexpr Carry operator|(Carry a, Carry b) {
  return static_cast<Carry>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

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
