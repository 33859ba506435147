// What the fast plan fuses on an accelerator, where the kernels are libtorch's.
#include "ops/fast/device.h"

#include <cmath>

namespace rushlight::ops::fast {
namespace {

bool is_accelerator(const Target& target) { return !target.device.is_cpu() && keeps_types(target); }

// MatMul with a constant matrix, then Add of a constant row.
std::optional<Patch> fuse_bias(const Node& node, const GraphView& graph) {
  for (const size_t side : {0, 1}) {
    const Node* product = graph.sole_producer(node.inputs[side], "MatMul");
    const Tensor* weights = product ? float_constant(graph, product->inputs[1]) : nullptr;
    const Tensor* bias = float_constant(graph, node.inputs[1 - side]);
    if (node.opset < 7 || !weights || !bias || weights->dim() != 2 || bias->sizes() != weights->sizes().slice(1))
      continue;
    return Patch::replace_with(
        fused_node("Addmm", node, {product->inputs[0], product->inputs[1], node.inputs[1 - side]}));
  }
  return std::nullopt;
}

Tensor addmm(const Tensor& x, const Tensor& weights, const Tensor& bias) {
  require(x.dim() > 0 && x.size(-1) == weights.size(0), "A must have {} columns", weights.size(0));
  at::DimVector shape(x.sizes());
  shape.back() = weights.size(1);
  return at::addmm(bias, flatten_at(x, x.dim() - 1), weights).view(shape);
}

}  // namespace

Tensor device_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& bias, float scale,
                        bool nan_to_zero) {
  const auto like_query = [&](const Tensor& matrices) {
    at::DimVector shape(query.sizes());
    std::ranges::copy(matrices.sizes().slice(shape.size() - 2), shape.end() - 2);
    return matrices.expand(shape);
  };
  at::DimVector scores(query.sizes());
  scores.back() = keys.size(-1);
  const Tensor y = at::scaled_dot_product_attention(query, like_query(keys.mT()), like_query(values),
                                                    bias.defined() ? OptionalTensor(bias.expand(scores)) : std::nullopt,
                                                    0, false, scale);
  // Where no score of a row is finite, Softmax gives NaN and the fused kernel may give zeros.
  Tensor usable_keys = keys.isfinite().all(-2, true);
  if (bias.defined()) usable_keys = usable_keys & bias.isfinite();
  const Tensor is_dead = ~(usable_keys.any(-1, true) & query.isfinite().all(-1, true));
  if (!nan_to_zero) return y.masked_fill(is_dead, NAN);
  // Weights of zero still give NaN against a value that is not finite.
  const Tensor by_zero_weights = (values * 0).sum(-2, true);
  return at::where(is_dead | y.isnan(), by_zero_weights, y);
}

void add_device_fusions(Registry& ops) {
  add_fused(ops, "Addmm", addmm);
  add_rule_for(is_accelerator, ops, {"fuse_bias", Stage::kLower, {"Add"}, fuse_bias});
}

}  // namespace rushlight::ops::fast
