// com.microsoft: what ONNX Runtime's optimizer makes of activations, products and normalizations.
#include "ops/families.h"
#include "ops/microsoft/expansion.h"
#include "ops/normalization.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

constexpr float kTransformerEpsilon = 1e-12F;

void gelu(Expansion& x) {
  const std::string form = x.node.op_type == "FastGelu" ? "tanh" : "none";
  x.output(0, x("Gelu", {x.plus(x.input(0), x.input(1))}, {{"approximate", {form}}}));
}

void quick_gelu(Expansion& x) { x.output(0, x("Swish", {x.input(0)}, {{"alpha", {x.node.attr("alpha", 1.702F)}}})); }

// The standard operator that attribute "activation" names. Its parameters are alpha and beta, or Clip's bounds.
std::string activated(Expansion& x, const std::string& y, const Floats& parameters) {
  static const Names kKnown{
      "Clip", "Elu",     "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh",
      "Selu", "Sigmoid", "Softplus",    "Softsign",  "Tanh",      "ThresholdedRelu"};
  const auto name = x.node.attr<std::string>("activation", "");
  if (name.empty()) return y;
  require(std::ranges::contains(kKnown, name), "'{}' is not a known activation", name);
  if (name == "Clip") {
    require(parameters.size() == 2, "Clip needs two activation_params");
    return x(name, {y, x.number(parameters[0], y), x.number(parameters[1], y)});
  }
  Attributes attributes;
  if (!parameters.empty()) attributes["alpha"] = {parameters[0]};
  if (parameters.size() > 1) attributes["beta"] = {parameters[1]};
  for (const auto& [key, value] : x.attributes({"activation_alpha", "activation_beta", "activation_gamma"}))
    attributes[key.substr(key.find('_') + 1)] = value;
  return x(name, {y}, std::move(attributes));
}

void fused_conv(Expansion& x) {
  const std::string y = x("Conv", {x.input(0), x.input(1), x.input(2)},
                          x.attributes({"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}));
  x.output(0, activated(x, x.plus(y, x.input(3)), x.node.attr<Floats>("activation_params", {})));
}

void fused_gemm(Expansion& x) {
  x.output(
      0,
      activated(x, x("Gemm", {x.input(0), x.input(1), x.input(2)}, x.attributes({"alpha", "beta", "transA", "transB"})),
                {}));
}

void fused_matmul(Expansion& x) {
  const auto operand = [&](size_t index, const std::string& side) {
    if (!x.node.flag("trans" + side) && !x.node.flag("transBatch" + side)) return x.input(index);
    return x("rushlight:MatrixTranspose", {x.input(index)},
             {{"matrix", integer(x.node.flag("trans" + side))}, {"batch", integer(x.node.flag("transBatch" + side))}});
  };
  const std::string y = x("MatMul", {operand(0, "A"), operand(1, "B")});
  const float alpha = x.node.attr("alpha", 1.0F);
  x.output(0, alpha == 1 ? y : x("Mul", {y, x.number(alpha, y)}));
}

// With "batch", the first axis is that of the rows. With "matrix", rows and columns then change places.
Kernel matrix_transpose(const Node& node) {
  return [batch = node.flag("batch"), matrix = node.flag("matrix")](const Tensor& x) {
    if (x.dim() < 2) return x;
    const Tensor rows_last = batch ? x.movedim(0, -2) : x;
    return matrix ? rows_last.transpose(-1, -2) : rows_last;
  };
}

Attributes epsilon_of(const Node& node) { return {{"epsilon", {node.attr("epsilon", kTransformerEpsilon)}}}; }

void skip_layer_normalization(Expansion& x) {
  const bool centred = x.node.op_type == "SkipLayerNormalization";
  const std::string sum = x("Add", {x.plus(x.input(0), x.input(centred ? 4 : 3)), x.input(1)});
  const bool has_statistics = x.node.has_output(1) || x.node.has_output(2);
  const Names results =
      centred ? x.apply("LayerNormalization", {sum, x.input(2), x.input(3)}, epsilon_of(x.node), has_statistics ? 3 : 1)
              : x.apply("SimplifiedLayerNormalization", {sum, x.input(2)}, epsilon_of(x.node), has_statistics ? 2 : 1);
  x.output(0, results[0]);
  if (x.node.has_output(1)) x.output(1, centred ? results[1] : x("ConstantOfShape", {x("Shape", {results[1]})}));
  x.output(2, results.back());
  x.output(3, sum);
}

Kernel simplified_layer_normalization(const Node& node) {
  return [axis = node.attr<int64_t>("axis", -1), epsilon = node.attr("epsilon", 1e-5F)](const Tensor& x,
                                                                                        const Tensor& scale) {
    const Normalized result = layer_normalize(x, axis, epsilon, false, scale);
    return std::tuple(result.y, result.inverse_deviation);
  };
}

// `table(i)` gives input i as floats.
void embed(Expansion& x, const std::function<std::string(size_t)>& table, std::string positions) {
  const std::string shape = x("Shape", {x.input(0)});
  const std::string one = x.constant(int_scalar(1));
  if (positions.empty()) positions = x("Range", {x.constant(int_scalar(0)), x("Gather", {shape, one}), one});
  std::string sum = x("Add", {x("Gather", {table(2), x.input(0)}), x("Gather", {table(3), positions})});
  if (!x.input(1).empty()) sum = x("Add", {sum, x("Gather", {table(4), x.input(1)})});
  x.output(0, x("LayerNormalization", {sum, table(5), table(6)}, epsilon_of(x.node)));
  if (x.node.has_output(1)) {
    const std::string mask = x.input(7).empty() ? x("Sub", {x.input(0), x.input(0)}) : x.input(7);
    x.output(1, x("ReduceSum", {mask, x.constant(int_tensor({1}))}, {{"keepdims", integer(0)}}));
  }
  x.output(2, sum);
}

void embed_layer_normalization(Expansion& x) {
  embed(x, [&](size_t index) { return x.input(index); }, x.input(8));
}

void quantized_embed_layer_normalization(Expansion& x) {
  embed(
      x, [&](size_t index) { return x("DequantizeLinear", {x.input(index), x.input(index + 6), x.input(index + 11)}); },
      "");
}

}  // namespace

void add_microsoft_fused_ops(Registry& ops) {
  for (const char* name : {"BiasGelu", "FastGelu", "Gelu"}) add_expanded(ops, name, gelu);
  for (const char* name : {"FusedMatMul", "TransposeMatMul"}) add_expanded(ops, name, fused_matmul);
  for (const char* name : {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})
    add_expanded(ops, name, skip_layer_normalization);
  add_expanded(ops, "EmbedLayerNormalization", embed_layer_normalization);
  add_expanded(ops, "FusedConv", fused_conv);
  add_expanded(ops, "FusedGemm", fused_gemm);
  add_expanded(ops, "QEmbedLayerNormalization", quantized_embed_layer_normalization);
  add_expanded(ops, "QuickGelu", quick_gelu);
  add_kernel(ops, "rushlight:MatrixTranspose", matrix_transpose);
  // The optimizer writes this into the default domain.
  ops.add("SimplifiedLayerNormalization", 1, simplified_layer_normalization)
      .depends_on(Dependence::kInputs)
      .output_type = [](const Node& node, size_t output, const GraphView& graph) {
    return output == 0 && node.has_input(1) ? graph.element_type(node.inputs[1]) : ElementType::kFloat;
  };
}

}  // namespace rushlight::ops
