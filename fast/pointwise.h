// Standard operators as steps over spans of floats.
#pragma once

#include "fast/common.h"

namespace rushlight::fast {

struct PointwiseOp {
  /// A value of the graph or, if that is empty, a number.
  struct Operand {
    std::string value;
    float number = 0;
  };

  const simd::PointwiseFunction* function = nullptr;
  std::vector<Operand> operands;
  ElementType result = ElementType::kFloat;  ///< Float, bool or uint8.

  bool is(std::string_view name) const { return function->name == name; }
};

using TypeOf = std::function<ElementType(const std::string& value)>;

/// Nothing unless the node works element by element on those types, and is in the table of pointwise functions.
std::optional<PointwiseOp> as_pointwise(const Node& node, const TypeOf& type_of);
inline std::optional<PointwiseOp> as_pointwise(const Node& node, const GraphView& graph) {
  return as_pointwise(node, [&](const std::string& value) { return graph.element_type(value); });
}

}  // namespace rushlight::fast
