// Places and instructions of a program under construction.
#pragma once

#include "fast/program/program.h"

namespace rushlight::fast {

/// Everything here throws an Error if the program cannot hold what is asked for.
class Builder {
 public:
  using Operands = std::vector<Register>;

  Program program;

  static Register constant(const Value& value);
  /// Fresh places, in whole vectors. The value varies if any of `sources` does.
  Register make(ElementType type, Ints shape, const Operands& sources = {});
  /// The same value, in the array.
  Register placed(const Register& value);

  /// The place of each element. Any operator that moves elements can be applied to this.
  Tensor places_of(const Register& value);
  /// The value whose elements are at these places. They are copied unless they follow each other already.
  Register gathered(const Tensor& places, const Operands& sources);
  Register broadcast(const Register& value, at::IntArrayRef shape);

  void emit(const Register& result, std::function<void(const Machine&)> action);
  void emit(const Register& result, simd::SpanOp op, const Operands& operands);
  static Instruction copy(const Register& to, const Register& from);

  /// Collects the instructions that `build` emits, which then run only where the caller puts them.
  Instructions conditionally(const std::function<void()>& build);

 private:
  Instructions& list_for(const Register& result);

  Instructions* branch_ = nullptr;
};

}  // namespace rushlight::fast
