// Products with constant weights become layers.
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "fast/rewrite/held_weights.h"
#include "ops/microsoft/blockwise.h"

namespace rushlight::fast {
namespace {

// A layer, and what its node reads.
struct Product {
  Layer layer;
  Names inputs;

  Patch replacing(const Node& node) const {
    return Patch::replace_with(
        with_layer(fused_node(layer.integers ? "QuantizedLinear" : "Linear", node, inputs), layer));
  }
};

// For weights that meet floats. A scale for each column, or for all, is repeated for blocks of a convenient size.
std::optional<Codes> as_codes(const ScaledWeights& weights) {
  constexpr int64_t kBlockOfAColumn = 128;
  const bool has_blocks = weights.axis == 0 && weights.block_size > 0 && weights.block_size % 16 == 0 &&
                          weights.block_size <= round_up(weights.codes.size(0), kBlockOfAColumn);
  if (!is_worth_holding(weights.codes) || !(has_blocks || weights.goes_by(1))) return std::nullopt;
  const int64_t block_size = has_blocks ? weights.block_size : kBlockOfAColumn;
  const Ints blocks{ceil_div(weights.codes.size(0), block_size), weights.codes.size(1)};
  return Codes{.depth = weights.codes.size(0),
               .bits = weights.bits,
               .block_size = block_size,
               .is_signed = weights.codes.scalar_type() == at::kChar,
               .codes = weights.codes,
               .scales = weights.scale.expand(blocks),
               .zero_points = weights.zero_point.any().item<bool>() ? weights.zero_point.expand(blocks) : Tensor{}};
}

// These two give the product of a node's first two inputs, if the second is a constant matrix of their kind.
std::optional<Product> with_floats(const Node& node, const GraphView& graph, bool is_transposed) {
  const Tensor* matrix = float_constant(graph, node.inputs[1]);
  if (!matrix || matrix->dim() != 2 || matrix->numel() == 0) return std::nullopt;
  return Product{{Linear{}, is_transposed ? matrix->t() : *matrix}, {node.inputs[0]}};
}

std::optional<Product> with_few_bits(const Node& node, const GraphView& graph, bool is_transposed) {
  const std::string& x = node.inputs[0];
  if (const Tensor* halves = half_weights(graph, node.inputs[1]); halves && !graph.constant(x))
    return Product{{Linear{}, is_transposed ? halves->t() : *halves}, {x}};
  const std::optional<ScaledWeights> given = scaled_weights(graph, node.inputs[1]);
  if (!given || given->codes.dim() != 2 || graph.constant(x)) return std::nullopt;
  const ScaledWeights weights = is_transposed ? given->transposed() : *given;
  if (const auto found = integers_for(graph, x, weights, 1))
    return Product{{Linear{}, weights.codes, {}, found->first}, {found->second, "", ""}};
  const std::optional<Codes> codes = as_codes(weights);
  return codes ? std::optional(Product{{Linear{.codes = codes}, codes->codes}, {x}}) : std::nullopt;
}

template <auto kProductOf>
std::optional<Patch> lower_matmul(const Node& node, const GraphView& graph) {
  const std::optional<Product> product = kProductOf(node, graph, false);
  return product ? std::optional(product->replacing(node)) : std::nullopt;
}

template <auto kProductOf>
std::optional<Patch> lower_gemm(const Node& node, const GraphView& graph) {
  std::optional<Product> product = kProductOf(node, graph, node.flag("transB"));
  if (!product || node.flag("transA") || node.attr<float>("alpha") != 1) return std::nullopt;
  Layer& layer = product->layer;
  if (node.opset < 29) std::get<Linear>(layer.form).rank = 2;  // From then on, A may have any rank.
  if (const auto beta = node.attr<float>("beta"); node.has_input(2) && beta != 0) {
    const Tensor* bias = float_constant(graph, node.inputs[2]);
    const Ints row{1, layer.channels()};
    if (!bias || !at::is_expandable_to(bias->sizes(), row)) return std::nullopt;
    layer.epilogue.bias = (beta == 1 ? *bias : *bias * beta).expand(row)[0];
  }
  return product->replacing(node);
}

std::optional<Patch> lower_matmul_nbits(const Node& node, const GraphView& graph) {
  const auto optional = [&](size_t index) {
    return node.has_input(index) ? graph.constant_tensor(node.inputs[index]) : nullptr;
  };
  for (size_t i = 1; i < node.inputs.size(); ++i) {
    if (node.has_input(i) && !optional(i)) return std::nullopt;
  }
  if (!optional(1) || !optional(2) || optional(2)->scalar_type() != at::kFloat || optional(4)) return std::nullopt;
  const microsoft::BlockwiseMatrix matrix(node);
  // From this level on, the file allows its activations to be rounded to 8 bits.
  constexpr int64_t kIntegerLevel = 4;
  Codes codes{.depth = matrix.depth,
              .bits = matrix.bits,
              .block_size = matrix.block_size,
              .is_packed = true,
              .codes = matrix.codes(*optional(1)).contiguous().t(),
              .scales = matrix.scales(*optional(2)).t(),
              .allows_rounding = node.attr<int64_t>("accuracy_level", 0) >= kIntegerLevel};
  if (const Tensor* given = optional(3)) {
    const bool are_packed = given->scalar_type() == at::kByte;
    if (are_packed ? given->numel() != matrix.columns * ceil_div(matrix.blocks * matrix.bits, 8)
                   : !is_real(given->scalar_type()))
      return std::nullopt;
    codes.zero_points = (are_packed ? given->reshape({matrix.columns, -1}) : matrix.scales(*given)).t();
  }
  Layer layer{Linear{.codes = codes}, codes.codes};
  if (optional(5)) layer.epilogue.bias = optional(5)->to(at::kFloat).expand({matrix.columns});
  return Patch::replace_with(with_layer(fused_node("Linear", node, {node.inputs[0]}), std::move(layer)));
}

std::optional<Patch> lower_matmul_integer(const Node& node, const GraphView& graph) {
  const std::optional<Integers> integers = integers_of(node, graph, 1);
  const Tensor* weights = graph.constant_tensor(node.inputs[1]);
  if (!integers || weights->dim() != 2) return std::nullopt;
  return Product{{Linear{}, *weights, {}, integers}, {node.inputs[0], "", node.has_input(2) ? node.inputs[2] : ""}}
      .replacing(node);
}

}  // namespace

void add_linear_rules(Registry& ops) {
  add_cpu_rule(ops, {"narrow_matmul", Stage::kNarrow, {"MatMul"}, lower_matmul<with_few_bits>});
  add_cpu_rule(ops, {"narrow_gemm", Stage::kNarrow, {"Gemm"}, lower_gemm<with_few_bits>});
  add_cpu_rule(ops, {"lower_matmul", Stage::kLower, {"MatMul"}, lower_matmul<with_floats>});
  add_cpu_rule(ops, {"lower_gemm", Stage::kLower, {"Gemm"}, lower_gemm<with_floats>});
  add_cpu_rule(ops, {"lower_matmul_nbits", Stage::kLower, {"com.microsoft:MatMulNBits"}, lower_matmul_nbits});
  add_cpu_rule(ops, {"lower_matmul_integer", Stage::kLower, {"MatMulInteger"}, lower_matmul_integer});
}

}  // namespace rushlight::fast
