// The groups of fused operators, one to a file, and what they are registered with.
#pragma once

#include "fast/descriptions.h"

namespace rushlight::fast {

void add_fused_attention(Registry& ops);
void add_fused_convolutions(Registry& ops);
void add_fused_decoding(Registry& ops);
void add_fused_normalizations(Registry& ops);
void add_fused_pointwise(Registry& ops);
void add_fused_products(Registry& ops);
void add_fused_quantization(Registry& ops);
void add_fused_recurrent(Registry& ops);
void add_fused_sizes(Registry& ops);
void add_programs(Registry& ops);
void add_tuned_kernels(Registry& ops);

/// Registers "rushlight:<name>", which yields floats.
template <class Definition>
Operator& add_fused(Registry& ops, const std::string& name, Definition definition) {
  Operator& op =
      ops.add(kDomain + ":" + name, 1, std::move(definition)).depends_on(Dependence::kInputs).keep_subgraphs();
  op.output_type = [](const Node&, size_t, const GraphView&) { return ElementType::kFloat; };
  return op;
}

/// A kernel that runs `general` if `attempt` declines, and tells the run's observer so.
Kernel or_else(Attempt attempt, Kernel general);
/// The same, with the nodes that `fused` stands for as the general kernel.
Kernel or_original(const Node& fused, const Target& target, Attempt attempt);

/// Checks that `x` fits the layer, and gives the shape of their product.
at::DimVector product_shape(const Tensor& x, int64_t depth, int64_t columns, std::optional<int64_t> rank);
/// For a graph of pointwise nodes from uint8 to uint8 that needs no stream. Otherwise an empty function.
Attempt on_bytes_alone(const Graph& graph, const Target& target);

/// Makes `y` the output and returns true, unless it is undefined.
inline bool set_if_defined(Call& call, Tensor y) {
  const bool is_defined = y.defined();
  if (is_defined) call.set(0, std::move(y));
  return is_defined;
}

inline bool is_vector(const Value& value, int64_t size) {
  return is_float(value) && value.shape() == at::IntArrayRef(size) && value.tensor().is_contiguous();
}

/// Whether `x` has elements, and `axis` names its last axis.
inline bool has_rows_along(const Tensor& x, int64_t axis) {
  return x.dim() > 0 && x.numel() > 0 && (axis == -1 || axis == x.dim() - 1);
}

}  // namespace rushlight::fast
