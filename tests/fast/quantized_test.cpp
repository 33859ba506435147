// Quantized graphs: what they are lowered to, and that the integers are those that the real numbers round to.
#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

using Weights = std::map<std::string, Value>;

// Bytes around the middle of their type, with this deviation.
Tensor bytes(at::IntArrayRef shape, at::ScalarType type, double deviation = 60) {
  const Tensor levels = (at::randn(shape) * deviation).round().clamp(INT8_MIN, INT8_MAX);
  return (type == at::kByte ? levels - INT8_MIN : levels).to(type);
}

Tensor scalar(float number) { return at::scalar_tensor(number, at::kFloat); }

Names without_flips(Names operators) {
  std::erase(operators, "fused Flip");
  return operators;
}

// `real` gives the numbers that `quantized` rounds by its "ys" and "yz". Only a near-tie may go either way.
void check_rounds_rightly(const Model& quantized, const Model& real, const Values& inputs, const Weights& weights) {
  const Tensor exact =
      run(Session(real, {.plan = PlanKind::kPlain, .precision = Precision::kFloat64}), inputs)[0].tensor();
  const Tensor& zero_point = weights.at("yz").tensor();
  const double least = zero_point.scalar_type() == at::kByte ? 0 : INT8_MIN;
  const Tensor levels =
      (exact / weights.at("ys").tensor().item<double>() + zero_point.item<double>()).clamp(least, least + UINT8_MAX);
  const Tensor y = run(Session(quantized, {.threads = 2}), inputs)[0].tensor();
  REQUIRE(y.sizes() == exact.sizes());
  CHECK(y.scalar_type() == zero_point.scalar_type());
  CHECK((y - levels).abs().max().item<double>() < 0.501);
  // A result at either end of its range would be right for many a wrong sum.
  CHECK(((y > y.min()) & (y < y.max())).to(at::kFloat).mean().item<double>() > 0.2);
  CHECK(declined_operators(quantized, inputs).empty());
}

struct Convolution {
  Ints input;
  Ints weights;
  std::string attributes;
};

Convolution any_convolution() {
  const Convolution drawn = GENERATE(values<Convolution>({
      {{2, 3, 20, 19}, {20, 3, 7, 7}, "pads = [3, 2, 3, 1], strides = [2, 2]"},
      {{1, 64, 9, 8}, {70, 64, 1, 1}, "group = 1"},
      {{1, 6, 9, 8}, {5, 6, 1, 1}, "strides = [2, 1]"},
      {{1, 33, 14, 14}, {17, 33, 3, 3}, "pads = [2, 2, 2, 2], dilations = [2, 2]"},
      {{2, 21, 11, 16}, {21, 1, 3, 3}, "group = 21, pads = [1, 1, 1, 1]"},
      {{1, 24, 15, 15}, {24, 1, 5, 3}, "group = 24, strides = [2, 2], dilations = [2, 1], pads = [4, 0, 0, 3]"},
      {{1, 4, 30, 30}, {4, 1, 17, 17}, "group = 4"},
      {{1, 18, 7, 7}, {24, 3, 3, 3}, "group = 6, pads = [1, 1, 1, 1]"},
      {{1, 5, 7, 7}, {15, 1, 2, 2}, "group = 5"},
      {{2, 10, 50}, {40, 5, 3}, "group = 2, auto_pad = \"SAME_UPPER\""},
  }));
  UNSCOPED_INFO(drawn.attributes);
  return drawn;
}

TEST_CASE("A quantized convolution has one kernel, whatever its spelling, types and geometry", "[fast][quantized]") {
  at::manual_seed(1);
  const auto [input, shape, attributes] = any_convolution();
  const auto [x_type, w_type, is_by_channel] =
      GENERATE(table<at::ScalarType, at::ScalarType, bool>({{at::kByte, at::kChar, true},
                                                            {at::kChar, at::kChar, false},
                                                            {at::kByte, at::kByte, false},
                                                            {at::kChar, at::kByte, true}}));
  CAPTURE(x_type, w_type, is_by_channel);
  const Ints each = is_by_channel ? Ints{shape[0]} : Ints{};
  const Tensor w = bytes(shape, w_type);
  const Tensor scales = at::rand(each) + 0.5;
  const Weights weights{{"xs", scalar(0.02F)},
                        {"xz", bytes({}, x_type, 5)},
                        {"w", w},
                        {"ws", scales},
                        {"wz", bytes(each, w_type, w_type == at::kByte ? 4 : 0)},
                        {"b", at::randint(-2000, 2000, {shape[0]}, at::kInt)},
                        {"bs", scales * 0.02F},
                        {"ys", scalar(static_cast<float>(std::sqrt(w[0].numel())))},
                        {"yz", bytes({}, x_type, 20)}};
  const std::string head = text("g ({}[] x) => (y) {{ ", name_of(x_type));
  const std::string spelled =
      head + text(
                 "xr = DequantizeLinear (x, xs, xz)  wr = DequantizeLinear <axis = 0> (w, ws, wz)  "
                 "br = DequantizeLinear <axis = 0> (b, bs)  c = Conv <{}> (xr, wr, br) ",
                 attributes);
  const Values inputs{bytes(input, x_type, GENERATE(25, 90))};
  const Model qdq = model_of(spelled + "r = Relu (c)  y = QuantizeLinear (r, ys, yz) }", 23, weights);
  const Model qlinear =
      model_of(head + text("y = QLinearConv <{}> (x, xs, xz, w, ws, wz, ys, yz, b) }}", attributes), 23, weights);
  const Model integer = model_of(head + text("y = ConvInteger <{}> (x, w, xz, wz) }}", attributes), 23, weights);
  for (const Model* model : {&qdq, &qlinear, &integer})
    CHECK(without_flips(fast_operators(*model)) == Names{"fused QuantizedConv"});
  check_rounds_rightly(qdq, model_of(spelled + "y = Relu (c) }", 23, weights), inputs, weights);
  check_rounds_rightly(qlinear, model_of(spelled + "y = Identity (c) }", 23, weights), inputs, weights);
  check_plans_agree(integer, inputs, 0);
}

TEST_CASE("A quantized product has one kernel, whatever its spelling", "[fast][quantized]") {
  at::manual_seed(2);
  const at::ScalarType type = GENERATE(at::kByte, at::kChar);
  const Tensor w = bytes({70, 37}, at::kChar);
  const Weights weights{{"xs", scalar(0.02F)},     {"xz", bytes({}, type, 20)},  {"w", w},
                        {"t", w.t().contiguous()}, {"ws", at::rand({37}) + 0.5}, {"wz", bytes({37}, at::kChar, 5)},
                        {"ys", scalar(9)},         {"yz", bytes({}, type, 20)}};
  const auto model = [&](const std::string& nodes) {
    return model_of(text("g ({}[] x) => (y) {{ xr = DequantizeLinear (x, xs, xz)  wr = DequantizeLinear (w, ws, wz)  "
                         "tr = DequantizeLinear <axis = 0> (t, ws, wz)  {} }}",
                         name_of(type), nodes),
                    23, weights);
  };
  const std::string nodes = GENERATE("p = MatMul (xr, wr)  y = QuantizeLinear (p, ys, yz)",
                                     "p = Gemm <transB = 1> (xr, tr)  y = QuantizeLinear (p, ys, yz)",
                                     "u = Transpose (tr)  p = MatMul (xr, u)  y = QuantizeLinear (p, ys, yz)",
                                     "y = QLinearMatMul (x, xs, xz, w, ws, wz, ys, yz)",
                                     "y = com.microsoft.QGemm <transB = 1> (x, xs, xz, t, ws, wz, , ys, yz)");
  CAPTURE(type, nodes);
  CHECK(without_flips(fast_operators(model(nodes))) == Names{"fused QuantizedLinear"});
  for (const int64_t rows : {1, 30}) {
    check_rounds_rightly(model(nodes), model("y = MatMul (xr, wr)"), {bytes({rows, 70}, type)}, weights);
    check_plans_agree(model("y = MatMulInteger (x, w, xz, wz)"), {bytes({2, rows, 70}, type)}, 0);
  }
}

TEST_CASE("A dynamically quantized convolution takes its scales, bias, residual and activation", "[fast][quantized]") {
  at::manual_seed(3);
  const int64_t groups = GENERATE(1, 12);
  const Model model = model_of(text(R"(g (float[N,12,H,W] x) => (y) {{ q, s, z = DynamicQuantizeLinear (x)
    i = ConvInteger <pads = [1, 1, 1, 1], group = {}> (q, w, z, wz)  f = Cast <to = 1> (i)  both = Mul (s, ws)
    p = Mul (f, both)  a = Add (p, b)  r = Add (a, x)  y = Tanh (r) }})",
                                    groups),
                               23,
                               {{"w", bytes({12, 12 / groups, 3, 3}, at::kByte)},
                                {"wz", bytes({}, at::kByte, 9)},
                                {"ws", scalar(0.002F)},
                                {"b", at::randn({1, 12, 1, 1})}});
  CHECK(fast_operators(model) == Names{"DynamicQuantizeLinear", "fused QuantizedConv"});
  const Tensor x = at::randn({2, 12, 9, 10});
  for (const Tensor& input : {x, x.contiguous(at::MemoryFormat::ChannelsLast), x * 0, x * NAN, x.slice(0, 0, 0)})
    check_plans_agree(model, {input});
}

TEST_CASE("Bytes stay bytes through pools, moves, Concat and activations", "[fast][quantized]") {
  at::manual_seed(4);
  const at::ScalarType type = GENERATE(at::kByte, at::kChar);
  const Model model =
      model_of(text(R"(g ({}[N,C,H,W] x) => (y) {{
    a = DequantizeLinear (x, s, z)  b = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)  c = QuantizeLinear (b, s, z)
    d = DequantizeLinear (c, s, z)  e = Sigmoid (d)  f = QuantizeLinear (e, fine, z)  g = DequantizeLinear (f, fine, z)
    h = Mul (d, g)  i = QuantizeLinear (h, t, z)  j = DequantizeLinear (i, t, z)
    k = Concat <axis = 1> (j, a)  l = Flatten (k)  y = QuantizeLinear (l, t, z) }})",
                    name_of(type)),
               23, {{"s", scalar(0.05F)}, {"t", scalar(0.033F)}, {"fine", scalar(0.01F)}, {"z", bytes({}, type, 9)}});
  CHECK(without_flips(fast_operators(model)) ==
        Names{"MaxPool", "fused Pointwise", "fused Pointwise", "Concat", "Flatten"});
  const Tensor x = bytes({2, 19, 7, 30}, type).contiguous(at::MemoryFormat::ChannelsLast);
  CHECK(declined_operators(model, {x}).empty());
  for (const Tensor& input : {x, x.contiguous(), x.slice(3, 0, 30, 2)}) check_plans_agree(model, {input}, 0);
}

TEST_CASE("A window that holds only padding gives the lowest value, in floats and in bytes", "[fast][quantized]") {
  const Model model = model_of(R"(g (uint8[N,C,H,W] x) => (y) { a = DequantizeLinear (x, s, z)
    b = MaxPool <kernel_shape = [2, 1], pads = [1, 0, 1, 0]> (a)  y = QuantizeLinear (b, s, z) })",
                               23, {{"s", scalar(1)}, {"z", of("uint8", "9")}});
  check_model(model, {at::empty({1, 1, 0, 2}, at::kByte)}, {at::zeros({1, 1, 1, 2}, at::kByte)});
}

TEST_CASE("Quantized sums and products round rightly, with or without broadcasting", "[fast][quantized]") {
  at::manual_seed(5);
  const Weights weights{{"as", scalar(0.02F)},
                        {"bs", scalar(0.013F)},
                        {"z", bytes({}, at::kByte, 20)},
                        {"ys", scalar(0.03F)},
                        {"yz", bytes({}, at::kByte, 20)}};
  const std::string nodes =
      GENERATE("r = Add (p, q)", "s = Add (q, p)  r = Relu (s)", "r = Mul (p, q)", "s = Add (p, p)  r = Sub (s, q)");
  CAPTURE(nodes);
  const auto model = [&](const std::string& last) {
    return model_of(
        "g (uint8[] a, uint8[] b) => (y) { p = DequantizeLinear (a, as, z)  q = DequantizeLinear (b, bs, yz) " + nodes +
            last,
        23, weights);
  };
  const Model quantized = model("  y = QuantizeLinear (r, ys, yz) }");
  CHECK(fast_operators(quantized) == Names{"fused Pointwise"});
  for (const Tensor& b : {bytes({33, 31}, at::kByte), bytes({31, 33}, at::kByte).t(), bytes({31}, at::kByte)})
    check_rounds_rightly(quantized, model("  y = Identity (r) }"), {bytes({33, 31}, at::kByte), b}, weights);
}

TEST_CASE("Quantizing floats treats ties, NaN and infinities as the plain plan does", "[fast][quantized]") {
  const Tensor x =
      at::cat({at::arange(-400, 400) * 0.25, at::tensor({NAN, HUGE_VALF, -HUGE_VALF, 1e30F})}).to(at::kFloat);
  for (const Value& zero_point : {of("uint8", "3"), of("int8", "-7")})
    check_plans_agree(
        model_of("g (float[N] x) => (y) { y = QuantizeLinear (x, s, z) }", 23, {{"s", scalar(0.5)}, {"z", zero_point}}),
        {x}, 0);
}

// What `inspect` shows of the weights of a model's first layer.
std::string stored_weights(const Model& model) {
  const Session session(model);
  for (const Node* node : session.nodes()) {
    if (node->attributes.contains("weights")) return describe(node->attributes.at("weights"));
  }
  return "";
}

TEST_CASE("Weights that meet floats stay in their few bits", "[fast][quantized]") {
  at::manual_seed(6);
  const auto [type, attributes, scales] =
      GENERATE(table<std::string, std::string, Ints>({{"int8", "axis = 1", {250}},
                                                      {"uint8", "axis = 0", {}},
                                                      {"int4", "axis = 0, block_size = 32", {10, 250}},
                                                      {"uint4", "axis = 0, block_size = 128", {3, 250}}}));
  CAPTURE(type, attributes);
  const at::ScalarType dtype = dtype_of(element_type_from_name(type).value_or(ElementType::kFloat));
  const auto codes = [&](at::IntArrayRef shape) {
    return convert(at::randint(8, shape, at::kInt) - (is_unsigned(dtype) ? 0 : 4), dtype);
  };
  const Model model = model_of(
      text("g (float[N,300] x) => (y) {{ r = DequantizeLinear <{}> (w, s, z)  y = MatMul (x, r) }}", attributes), 23,
      {{"w", codes({300, 250})}, {"s", at::rand(scales)}, {"z", codes(scales)}});
  CHECK_THAT(stored_weights(model), ContainsSubstring("int8[300,250]"));
  for (const int64_t rows : {1, 20}) check_plans_agree(model, {at::randn({rows, 300})});
}

TEST_CASE("Large weights of 16 bits stay so", "[fast][quantized]") {
  at::manual_seed(7);
  const at::ScalarType type = GENERATE(at::kHalf, at::kBFloat16);
  const Tensor w = at::randn({250, 300}).to(type);
  const Model model = model_of(
      text("g ({}[N,300] x) => (y) {{ t = Transpose (w)  p = MatMul (x, t)  y = Cast <to = 1> (p) }}", name_of(type)),
      23, {{"w", w}});
  CHECK_THAT(stored_weights(model), ContainsSubstring("float16[300,250]"));
  const Tensor x = at::randn({3, 300}).to(type);
  check_equal(run(Session(model), {x}), {x.to(at::kDouble).mm(w.t().to(at::kDouble)).to(at::kFloat)}, {1e-5, 1e-4});
}

TEST_CASE("Weights that no layer takes are folded, however many scales they have", "[fast][quantized]") {
  at::manual_seed(8);
  const Model model =
      model_of("g (float[1,3000,4,4] x) => (y) { r = DequantizeLinear <axis = 0> (w, s)  y = ConvTranspose (x, r) }",
               23, {{"w", bytes({3000, 8, 3, 3}, at::kChar)}, {"s", at::rand({3000})}});
  CHECK(fast_operators(model) == Names{"fused ConvTranspose"});
  check_plans_agree(model, {at::randn({1, 3000, 4, 4})});
}

TEST_CASE("A quantized table is gathered before it is dequantized", "[fast][quantized]") {
  const Model model = model_of("g (int64[N] i) => (y) { r = DequantizeLinear (w, s)  y = Gather (r, i) }", 23,
                               {{"w", bytes({50, 8}, at::kByte)}, {"s", scalar(0.1F)}});
  CHECK(fast_operators(model) == Names{"Gather", "fused Pointwise"});
  check_plans_agree(model, {ints("[49, 0, -1]")}, 0);
}

TEST_CASE("A dynamically quantized LSTM runs on the fused cells", "[fast][quantized]") {
  at::manual_seed(9);
  const Model model = model_of(R"(g (float[T,N,6] x) => (y) {
    y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, , , , , , s, z, s, z) })",
                               23,
                               {{"w", bytes({2, 6, 16}, at::kChar)},
                                {"r", bytes({2, 4, 16}, at::kChar)},
                                {"s", floats("[0.01, 0.02]")},
                                {"z", of("int8", "[0, 0]")}});
  CHECK(fast_operators(model)[0] == "fused LSTM");
  check_plans_agree(model, {at::randn({5, 3, 6})});
}

}  // namespace
}  // namespace rushlight::test
