// com.microsoft: what ONNX Runtime's quantizer makes, in 8 bits.
#include "ops/families.h"
#include "ops/microsoft/expansion.h"
#include "ops/quantization.h"
#include "ops/recurrent.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

// The input at `first`, whose scale and zero point follow it.
std::string real(Expansion& x, size_t first) {
  return x("DequantizeLinear", {x.input(first), x.input(first + 1), x.input(first + 2)});
}

// With the scale and zero point at `first`, in the type of the input `like`.
void output_quantized(Expansion& x, const std::string& y, size_t first, size_t like = 0) {
  const std::string zero_point = x.input(first + 1).empty() ? x.number(0, x.input(like)) : x.input(first + 1);
  x.output(0, x("QuantizeLinear", {y, x.input(first), zero_point}));
}

// QLinearAdd is Add between quantized tensors, and so on.
std::string standard_name(const Node& node) { return node.op_type.substr(std::string_view("QLinear").size()); }

void qlinear_binary(Expansion& x) { output_quantized(x, x(standard_name(x.node), {real(x, 0), real(x, 3)}), 6); }

// With "channels_last", an operator's images have their channels at the end.
std::string moved(Expansion& x, const std::string& image, int64_t from, int64_t to) {
  if (!x.node.flag("channels_last") && x.node.op_type != "NhwcMaxPool") return image;
  return x("rushlight:MoveAxis", {image}, {{"from", integer(from)}, {"to", integer(to)}});
}

void qlinear_unary(Expansion& x) {
  const Attributes attributes =
      x.attributes({"alpha", "auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"});
  output_quantized(x, moved(x, x(standard_name(x.node), {moved(x, real(x, 0), -1, 1)}, attributes), 1, -1), 3);
}

// QLinearConv and NhwcMaxPool, and the quantizer's own spelling of two standard operators.
void as_standard(Expansion& x) {
  Names inputs = x.node.inputs;
  inputs.at(0) = moved(x, inputs.at(0), -1, 1);
  x.output(0,
           moved(x, x(x.node.op_type == "NhwcMaxPool" ? "MaxPool" : x.node.op_type, inputs, x.node.attributes), 1, -1));
}

void qlinear_softmax(Expansion& x) {
  const std::string y = x("Softmax", {real(x, 0)}, x.attributes({"axis"}));
  x.patch.nodes.back().opset = x.node.attr<int64_t>("opset");
  output_quantized(x, y, 3);
}

void qlinear_reduce_mean(Expansion& x) {
  output_quantized(
      x, x("ReduceMean", {real(x, 0), x.constant(int_tensor(x.node.attr<Ints>("axes")))}, x.attributes({"keepdims"})),
      3);
}

void qlinear_concat(Expansion& x) {
  Names parts;
  for (size_t i = 2; i < x.node.inputs.size(); i += 3) parts.push_back(real(x, i));
  output_quantized(x, x("Concat", parts, x.attributes({"axis"})), 0, 2);
}

void qlinear_where(Expansion& x) { output_quantized(x, x("Where", {x.input(0), real(x, 1), real(x, 4)}), 7, 1); }

// The inputs are A, B, their scales, their zero points, and a bias.
void scaled_integer_product(Expansion& x, const Names& in) {
  const std::string sums = x("Cast", {x("MatMulInteger", {in[0], in[1], in[4], in[5]})},
                             {{"to", integer(static_cast<int64_t>(ElementType::kFloat))}});
  const auto as_float = [&](const std::string& scale) { return x("CastLike", {scale, sums}); };
  x.output(0, x.plus(x("CastLike", {x("Mul", {sums, x("Mul", {as_float(in[2]), as_float(in[3])})}), in[2]}), in[6]));
}

void matmul_integer_to_float(Expansion& x) {
  scaled_integer_product(x, {x.input(0), x.input(1), x.input(2), x.input(3), x.input(4), x.input(5), x.input(6)});
}

void dynamic_quantize_matmul(Expansion& x) {
  const Names a = x.apply("DynamicQuantizeLinear", {x.input(0)}, {}, 3);
  scaled_integer_product(x, {a[0], x.input(1), a[1], x.input(2), a[2], x.input(3), x.input(4)});
}

Kernel qgemm(const Node& node) {
  return [alpha = node.attr("alpha", 1.0F), transpose_a = node.flag("transA"), transpose_b = node.flag("transB")](
             const Tensor& a, double a_scale, const OptionalTensor& a_zero, const Tensor& b, const Tensor& b_scale,
             const OptionalTensor& b_zero, const OptionalTensor& c, std::optional<double> y_scale,
             const OptionalTensor& y_zero) {
    require(a.dim() == 2 && b.dim() == 2, "A and B must have rank 2");
    const Tensor sums = centred_product(transpose_a ? a.t() : a, transpose_b ? b.t() : b, a_zero, b_zero);
    const Tensor y = (c ? sums + *c : sums) * (b_scale.to(at::kDouble) * (a_scale * alpha / y_scale.value_or(1)));
    return y_scale ? quantize(y, y_zero.value_or(Tensor{}), (y_zero ? *y_zero : a).scalar_type()) : y.to(at::kFloat);
  };
}

// LSTM whose products see their left operand rounded to 8 bits. The weights are [directions, inputs, gates].
void dynamic_quantize_lstm(Expansion& x) {
  const auto weights = [&](size_t index, size_t scale) {
    return x("rushlight:DequantizeRecurrent", {x.input(index), x.input(scale), x.input(scale + 1)});
  };
  const Names outputs =
      x.apply("rushlight:RoundingLSTM",
              {x.input(0), weights(1, 8), weights(2, 10), x.input(3), x.input(4), x.input(5), x.input(6), x.input(7)},
              x.node.attributes, x.node.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) x.output(i, outputs[i]);
}

Tensor dequantize_recurrent(const Tensor& weights, const Tensor& scale, const Tensor& zero_point) {
  require(weights.dim() == 3, "the weights must have rank 3");
  const auto spread = [&](const Tensor& parameter) { return parameter.reshape({weights.size(0), 1, -1}); };
  return (centre(weights, spread(zero_point), scale.scalar_type()) * spread(scale)).transpose(1, 2);
}

Tensor round_to_bytes(const Tensor& x) {
  const auto [bytes, scale, zero_point] = dynamic_quantize(x);
  return centre(bytes, zero_point, x.scalar_type()) * scale;
}

Kernel move_axis(const Node& node) {
  return [from = node.attr<int64_t>("from"), to = node.attr<int64_t>("to")](const Tensor& x) {
    return x.movedim(from, to);
  };
}

}  // namespace

void add_microsoft_quantized_ops(Registry& ops) {
  for (const char* name : {"QLinearAdd", "QLinearMul"}) add_expanded(ops, name, qlinear_binary);
  for (const char* name : {"QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"})
    add_expanded(ops, name, qlinear_unary);
  for (const char* name : {"DequantizeLinear", "NhwcMaxPool", "QLinearConv", "QuantizeLinear"})
    add_expanded(ops, name, as_standard);
  add_expanded(ops, "DynamicQuantizeLSTM", dynamic_quantize_lstm);
  add_expanded(ops, "DynamicQuantizeMatMul", dynamic_quantize_matmul);
  add_expanded(ops, "MatMulIntegerToFloat", matmul_integer_to_float);
  add_expanded(ops, "QLinearConcat", qlinear_concat);
  add_expanded(ops, "QLinearReduceMean", qlinear_reduce_mean);
  add_expanded(ops, "QLinearSoftmax", qlinear_softmax);
  add_expanded(ops, "QLinearWhere", qlinear_where);
  ops.add(kDomain + "QGemm", 1, qgemm).depends_on(Dependence::kInputs);
  add_kernel(ops, "rushlight:DequantizeRecurrent", dequantize_recurrent, 1);
  add_kernel(ops, "rushlight:MoveAxis", move_axis);
  add_kernel(ops, "rushlight:RoundingLSTM",
             [](const Node& node) { return recurrent_kernel(node, Cell::kLstm, round_to_bytes); });
}

}  // namespace rushlight::ops
