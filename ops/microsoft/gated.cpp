// com.microsoft: the gated and recurrent layers of hybrid language models.
#include "ops/families.h"
#include "ops/linear_attention.h"
#include "ops/microsoft/expansion.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

void gated_add(Expansion& x) { x.output(0, x("Add", {x.input(0), x("Mul", {x.input(1), x.input(2)})})); }

// The last axis holds several heads, each as long as the scale, and each is normalized by itself.
void gated_rms_norm(Expansion& x) {
  const auto activation = x.node.attr<std::string>("activation", "silu");
  require(activation == "silu" || activation == "swish" || activation == "sigmoid", "'{}' is not a known activation",
          activation);
  const std::string by_head =
      x("Concat", {x.constant(int_tensor({-1})), x("Shape", {x.input(1)})}, {{"axis", integer(0)}});
  const std::string normalized =
      x("RMSNormalization", {x("Reshape", {x.input(0), by_head}), x.input(1)}, x.attributes({"epsilon"}));
  const std::string y = x("Reshape", {normalized, x("Shape", {x.input(0)})}, {{"allowzero", integer(1)}});
  x.output(0, x("Mul", {y, x(activation == "sigmoid" ? "Sigmoid" : "Swish", {x.input(2)})}));
}

Kernel linear_attention_gate(const Node& node) {
  require(!node.has_output(1) || node.has_input(3), "the output beta needs the input b");
  return in_float([](const Tensor& a, const Tensor& bias, const Tensor& scale, const OptionalTensor& b) {
    const Tensor sum = a + bias;
    return std::tuple(scale * at::logaddexp(sum, at::zeros_like(sum)), b ? b->sigmoid() : Tensor{});
  });
}

}  // namespace

void add_microsoft_gated_ops(Registry& ops) {
  add_expanded(ops, "GatedAdd", gated_add);
  add_expanded(ops, "GatedRMSNorm", gated_rms_norm);
  add_kernel(ops, kDomain + "CausalConvWithState", causal_conv_with_state).carry(Carry::kHalfAsFloat);
  add_kernel(ops, kDomain + "LinearAttentionGate", linear_attention_gate);
  // The state may have another type than the tokens.
  add_kernel(ops, kDomain + "LinearAttention", linear_attention).output_type = [](const Node& node, size_t output,
                                                                                  const GraphView& graph) {
    const size_t like = output == 1 && node.has_input(3) ? 3 : 0;
    return node.has_input(like) ? graph.element_type(node.inputs[like]) : ElementType::kUndefined;
  };
}

}  // namespace rushlight::ops
