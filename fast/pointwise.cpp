#include "fast/pointwise.h"

#include <cmath>

#include "fast/descriptions.h"

namespace rushlight::fast {
namespace {

using Role = simd::PointwiseFunction::Role;

// Most operators have the row of their own name. Empty for a node that no row computes.
std::string_view row_name(const Node& node) {
  if (node.is("Gelu")) return node.choice("approximate", {"none", "tanh"}) == 1 ? "GeluByTanh" : "Gelu";
  if (node.is("Swish") && node.attr<float>("alpha") != 1) return "";
  if (!node.is("Cast")) return node.op_type;
  const auto casts_to = [&](ElementType type) { return node.attr<int64_t>("to") == static_cast<int64_t>(type); };
  return casts_to(ElementType::kBool) ? "CastToBool" : casts_to(ElementType::kFloat) ? "Copy" : "";
}

PointwiseOp quantizing(const Node& node, const simd::Quantization& by, ElementType result) {
  return {simd::find_pointwise(node.op_type),
          {{node.inputs[0]}, {.number = by.scale}, {.number = static_cast<float>(by.zero_point)}},
          result};
}

}  // namespace

std::optional<PointwiseOp> as_pointwise(const Node& node, const TypeOf& type_of) {
  if (const auto* by = details_of<Quantize>(&node)) return quantizing(node, *by, ElementType::kUInt8);
  if (const auto* by = details_of<Dequantize>(&node)) return quantizing(node, *by, ElementType::kFloat);
  if (node.domain == kDomain && node.op_type == "RoundToHalf")
    return PointwiseOp{simd::find_pointwise(node.op_type), {{node.inputs[0]}}};
  PointwiseOp op{node.domain.empty() && node.opset >= 7 ? simd::find_pointwise(row_name(node)) : nullptr};
  if (!op.function) return std::nullopt;
  const Role role = op.function->role;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const bool takes_bool = role == Role::kLogic || (role == Role::kChoice && i == 0);
    if (node.has_input(i) && type_of(node.inputs[i]) != (takes_bool ? ElementType::kBool : ElementType::kFloat))
      return std::nullopt;
    op.operands.push_back({node.inputs[i]});
  }
  if (node.is("Clip")) {  // Its bounds are inputs, attributes or absent.
    op.operands.resize(3);
    op.operands[1].number = node.attr("min", -HUGE_VALF);
    op.operands[2].number = node.attr("max", HUGE_VALF);
  }
  if (op.operands.size() != op.function->input_count) return std::nullopt;
  for (const std::string_view key : op.function->attributes) {
    const auto* number = node.find_attr<float>(key);
    if (!number) return std::nullopt;
    op.operands.push_back({.number = *number});
  }
  if (role == Role::kTest || role == Role::kLogic) op.result = ElementType::kBool;
  return op;
}

}  // namespace rushlight::fast
