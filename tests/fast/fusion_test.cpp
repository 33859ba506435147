// Each rewrite is checked for what it makes of a graph, and against the plain plan.
#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

using Weights = std::map<std::string, Value>;

Tensor noise(at::IntArrayRef shape) { return at::randn(shape); }

// NaN and both infinities, each in one place.
Tensor poisoned(const Tensor& x) {
  const Tensor copy = x.clone();
  copy.view({-1})[0] = NAN;
  copy.view({-1})[x.numel() / 2] = HUGE_VAL;
  copy.view({-1})[x.numel() - 1] = -HUGE_VAL;
  return copy;
}

// A kernel that declined would only compare the plain plan with itself.
void check_fast_kernels(const Model& model, const Values& inputs, double tolerance = 2e-5) {
  const Names declined = declined_operators(model, inputs);
  CAPTURE(declined);
  CHECK(declined.empty());
  check_plans_agree(model, inputs, tolerance);
}

void check_fusion(const Model& model, const Names& operators, Values inputs) {
  CHECK(fast_operators(model) == operators);
  check_fast_kernels(model, inputs);
  inputs[0] = poisoned(inputs[0].tensor());
  check_fast_kernels(model, inputs);
}

// What the fast plan gives for a value before the session makes it contiguous.
Tensor last_result(const Model& model, const Values& inputs) {
  struct Keeper : Observer {
    Tensor last;
    void after(const Node& /*node*/, const Call& call) override { last = call.output(0).tensor(); }
  } keeper;
  run(Session(model), inputs, {.observer = &keeper});
  return keeper.last;
}

TEST_CASE("Constants fold, and a huge one is left to the run", "[fast]") {
  CHECK(fast_operators(model_of("g () => (y) <int64[1] n = {4}> { z = ConstantOfShape (n)  y = Cos (z) }")).empty());
  CHECK(fast_operators(model_of("g () => (y) <int64[2] n = {100000, 100000}> { y = ConstantOfShape (n) }")) ==
        Names{"ConstantOfShape"});
}

TEST_CASE("Equal nodes are shared, unless they are random", "[fast]") {
  CHECK(fast_operators(model_of("g (float[N] x) => (a, b) { a = Shape (x)  b = Shape (x) }")).size() == 1);
  CHECK(fast_operators(model_of("g (float[N] x) => (a, b) { a = Bernoulli (x)  b = Bernoulli (x) }")).size() == 2);
}

TEST_CASE("A shape that depends on elements is never cached", "[fast]") {
  const Session session(model_of(
      "g (float[3] x, int64[2] to) => (a, b) { n = NonZero (x)  a = Shape (n)  r = Reshape (x, to)  b = Shape (r) }"));
  check_equal(run(session, {floats("[1,0,0]"), ints("[1,3]")}), {ints("[1,1]"), ints("[1,3]")});
  check_equal(run(session, {floats("[1,1,0]"), ints("[3,1]")}), {ints("[1,2]"), ints("[3,1]")});
}

TEST_CASE("A convolution takes its normalization, residual and activation", "[fast]") {
  at::manual_seed(1);
  // By a product; by Winograd with shared tiles, private tiles, and weights transformed on the way; depthwise; and by
  // the library.
  const auto [channels, groups, side] = GENERATE(
      table<int64_t, int64_t, int64_t>({{5, 1, 9}, {40, 1, 14}, {20, 1, 45}, {200, 1, 11}, {21, 21, 10}, {12, 3, 7}}));
  CAPTURE(channels, groups, side);
  const Weights weights{{"w", noise({channels, channels / groups, 3, 3})},
                        {"v", noise({channels})},
                        {"variance", at::rand({channels}) + 0.5}};
  const Model model = model_of(text(R"(g (float[N,C,H,W] x) => (y) {{
    c = Conv <pads = [1, 1, 1, 1], group = {}> (x, w, v)  n = BatchNormalization (c, variance, v, v, variance)  s = Add (n, x)  y = Relu (s) }})",
                                    groups),
                               23, weights);
  check_fusion(model, {"fused Conv"}, {noise({2, channels, side, side + 1})});
}

TEST_CASE("A convolution reads a concatenation in place", "[fast]") {
  at::manual_seed(2);
  const std::string op = GENERATE("Conv <pads = [1, 1, 1, 1]>", "Conv <strides = [2, 2]>",
                                  "ConvTranspose <strides = [3, 3]>", "ConvTranspose");
  const Model model = model_of(
      "g (float[1,7,H,W] a, float[1,17,H,W] b) => (y) { x = Concat <axis = 1> (a, b)  y = " + op + " (x, w, bias) }",
      23, {{"w", noise({24, 24, 3, 3})}, {"bias", noise({24})}});
  CHECK(fast_operators(model).size() == 1);
  check_fast_kernels(model, {noise({1, 7, 16, 15}), noise({1, 17, 16, 15})});
}

TEST_CASE("A depthwise convolution takes the dense ones around it, at any width", "[fast]") {
  at::manual_seed(11);
  const std::string expand = GENERATE("Identity (x)", "Conv (x, one)", "Conv <pads = [1, 0, 1, 2]> (x, three, v)");
  const std::string window =
      GENERATE("pads = [1, 1, 1, 1]", "strides = [2, 2]", "dilations = [3, 2], pads = [7, 0, 1, 4]");
  const std::string project = GENERATE("Tanh (d)", "Conv (d, narrow)");
  CAPTURE(expand, window, project);
  const Model model = model_of(text("g (float[N,20,H,W] x, float[] r) => (y) {{ e = {}  d = Conv <group = 20, {}> (e, "
                                    "each, v)  p = {}  y = {} }}",
                                    expand, window, project, project == "Tanh (d)" ? "Identity (p)" : "Add (p, r)"),
                               23,
                               {{"one", noise({20, 20, 1, 1})},
                                {"three", noise({20, 20, 3, 3})},
                                {"each", noise({20, 1, 3, 3})},
                                {"narrow", noise({7, 20, 1, 1})},
                                {"v", noise({20})}});
  const bool is_alone = expand == "Identity (x)" && project == "Tanh (d)";
  for (const Ints& shape : {Ints{2, 20, 13, 59}, Ints{1, 20, 3, 60}, Ints{1, 20, 9, 8}})
    check_fusion(model, {is_alone ? "fused Conv" : "fused SeparableConv"}, {noise(shape) / 20, noise({7, 1, 1})});
}

Tensor channels_last(const Tensor& x) { return x.movedim(1, -1).contiguous().movedim(-1, 1); }

TEST_CASE("A normalization on its own takes the concatenation before it and the activation after", "[fast]") {
  at::manual_seed(13);
  const Model model = model_of(R"(g (float[] a, float[] b) => (y) {
    x = Concat <axis = 1> (a, b)  n = BatchNormalization (x, v, v, v, variance)  y = LeakyRelu (n) })",
                               23, {{"v", noise({40})}, {"variance", at::rand({40}) + 0.5}});
  check_fusion(model, {"fused ChannelAffine"}, {noise({5, 23}), noise({5, 17})});
  check_fusion(model, {"fused ChannelAffine"}, {noise({2, 23, 900}), noise({2, 17, 900})});
  check_fusion(model, {"fused ChannelAffine"}, {noise({2, 23, 30, 31}), channels_last(noise({2, 17, 30, 31}))});
  CHECK_THROWS_WITH(run(Session(model), {noise({1, 2}), noise({1, 2})}), ContainsSubstring("4 channels, not 40"));
}

TEST_CASE("A large mean does not cancel in a normalization", "[fast]") {
  const Model model = model_of(
      "g (float[] x) => (y) <float[2] mean = {1e6, 2e6}, float[2] one = {1, 1}, float[2] nine = {9, 9}>"
      "{ y = BatchNormalization <epsilon = 0.0> (x, one, one, mean, nine) }");
  check_model(model, {floats("[[1000003, 1999994]]")}, {floats("[[2, -1]]")});
}

TEST_CASE("A channel shuffle keeps the channels last", "[fast]") {
  const Model model = model_of("g (float[] x) => (y) { y = Transpose <perm = [0, 2, 1, 3, 4]> (x) }");
  const Tensor x = noise({2, 15, 40, 41});
  const Values by_pixel{channels_last(x).unflatten(1, {3, 5})};
  check_fast_kernels(model, by_pixel, 0);
  CHECK(last_result(model, by_pixel).flatten(1, 2).is_contiguous(at::MemoryFormat::ChannelsLast));
  CHECK(declined_operators(model, {x.unflatten(1, {3, 5})}) == Names{"Transpose"});
  check_plans_agree(model, {x.unflatten(1, {3, 5})}, 0);
}

TEST_CASE("Resizing and instance normalization agree in either layout", "[fast]") {
  at::manual_seed(15);
  const std::string node = GENERATE(
      R"(Resize (x, "", up))", R"(Resize <mode = "linear"> (x, "", up))", R"(Resize <mode = "cubic"> (x, "", all))",
      R"(Resize <mode = "linear", antialias = 1> (x, "", all))", "InstanceNormalization (x, v, w)");
  CAPTURE(node);
  const Model model = model_of(
      "g (float[] x) => (y) <float[4] up = {1, 1, 2, 3.5}, float[4] all = {1.5, 0.5, 0.3, 0.7}> { y = " + node + " }",
      23, {{"v", noise({37})}, {"w", noise({37})}});
  const Tensor x = noise({2, 37, 21, 18}) + 3;
  for (const Tensor& input : {x, channels_last(x), channels_last(poisoned(x)), channels_last(x).slice(3, 1)})
    check_fast_kernels(model, {input});
}

TEST_CASE("Averages over a channels-last image agree, whatever their windows count", "[fast]") {
  at::manual_seed(14);
  // The tuned kernel takes only windows that all count the same number of pixels.
  const auto [node, declines] = GENERATE(table<std::string, size_t>({
      {"AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)", 0},
      {"AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)", 1},
      {"AveragePool <kernel_shape = [3, 3], pads = [1, 0, 2, 1], count_include_pad = 1> (x)", 0},
      {"AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)", 1},
      {"ReduceMean (x, spatial)", 0},
      {"ReduceMean <keepdims = 0> (x, spatial)", 0},
      {"ReduceMean (x)", 1},
  }));
  CAPTURE(node);
  const Model model = model_of("g (float[] x) => (y) <int64[2] spatial = {-1, -2}> { y = " + node + " }");
  const Tensor x = noise({2, 21, 9, 12});
  CHECK(declined_operators(model, {channels_last(x)}).size() == declines);
  for (const Tensor& input : {x, poisoned(x)}) check_plans_agree(model, {channels_last(input)});
}

TEST_CASE("Weights are packed in place only where nothing else sees them", "[fast]") {
  at::manual_seed(12);
  const Tensor w = noise({80, 5, 3, 3});
  const Tensor before = w.clone();
  const Tensor x = noise({1, 5, 4, 4});
  for (int kind = 0; kind < 3; ++kind) {
    const auto weights = [&] { return std::array{w, w.clone(), at::from_blob(w.data_ptr(), w.sizes())}.at(kind); };
    Model model = model_of("g (float[] x) => (y) { y = Conv (x, w) }");
    model.graph.initializers.push_back({"w", weights()});
    const Session session(std::move(model));
    check_equal(run(session, {x}), {at::conv2d(x, before)}, {1e-5, 1e-5});
    CHECK(w.equal(before));
  }
}

TEST_CASE("A matrix that is given up is packed in place, in either order and with a ragged end", "[fast]") {
  at::manual_seed(16);
  const auto [depth, columns] = GENERATE(table<int64_t, int64_t>({{300, 10'501}, {2048, 1600}, {7, 523}}));
  const Tensor w = noise({depth, columns}) / std::sqrt(depth);
  const Tensor x = noise({2, depth});
  for (const bool transposed : {false, true}) {
    Model model = model_of(text("g (float[] x) => (y) {{ y = Gemm <transB = {:d}> (x, w) }}", transposed));
    model.graph.initializers.push_back({"w", (transposed ? w.t() : w).clone(at::MemoryFormat::Contiguous)});
    check_equal(run(Session(std::move(model)), {x}), {x.mm(w)}, {1e-5, 1e-5});
  }
}

TEST_CASE("A product takes its bias, residual and activation, at any size", "[fast]") {
  at::manual_seed(3);
  const auto [rows, depth, columns] = GENERATE(
      table<int64_t, int64_t, int64_t>({{1, 1, 1}, {7, 1700, 130}, {301, 33, 17}, {16, 96, 700}, {100, 800, 192}}));
  const std::string activation = GENERATE("Clip (s, low, high)", "LeakyRelu (s)", "Tanh (s)", "Softsign (s)");
  CAPTURE(rows, depth, columns, activation);
  const Model model = model_of(
      "g (float[M,K] x, float[M,N] r) => (y) <float low = {-1}, float high = {2}> { p = Gemm <transB = 1> (x, w, b)  s "
      "= Add (r, p)  y = " +
          activation + " }",
      23, {{"w", noise({columns, depth}) / std::sqrt(depth)}, {"b", noise({columns})}});
  check_fusion(model, {"fused Linear"}, {noise({rows, depth}), noise({rows, columns})});
}

TEST_CASE("A residual may broadcast either way", "[fast]") {
  const Model model = model_of("g (float[2,3] x, float[] r) => (y) { p = MatMul (x, w)  s = Add (p, r)  y = Relu (s) }",
                               23, {{"w", noise({3, 4})}});
  for (const Ints& shape : {Ints{2, 1}, Ints{5, 2, 4}})
    check_fusion(model, {"fused Linear"}, {noise({2, 3}), noise(shape)});
}

TEST_CASE("Spelled-out activations and normalizations are recognized", "[fast]") {
  at::manual_seed(4);
  const auto model = [](const std::string& nodes) {
    return model_of(
        "g (float[N,20] x) => (y) <float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float root "
        "= {1.4142135}, "
        "float k = {0.044715}, float c = {0.7978846}, float tiny = {1e-5}> { " +
            nodes + " }",
        17, {{"w", noise({20, 20})}, {"v", noise({20})}});
  };
  const Values x{noise({6, 20})};
  check_fusion(
      model("p = MatMul (x, w)  d = Div (p, root)  e = Erf (d)  g = Add (e, one)  m = Mul (p, g)  y = Mul (m, half)"),
      {"fused Linear"}, x);
  check_fusion(model("p = MatMul (x, w)  q = Pow (p, three)  r = Mul (q, k)  s = Add (p, r)  t = Mul (s, c)  u = Tanh "
                     "(t)  g = Add (u, one)  h = Mul (p, half)  y = Mul (h, g)"),
               {"fused Linear"}, x);
  check_fusion(model("p = MatMul (x, w)  s = Sigmoid (p)  y = Mul (p, s)"), {"fused Linear"}, x);
  const std::string root_of_mean =
      "q = Pow (d, two)  s = ReduceMean <axes = [-1]> (q)  e = Add (s, tiny)  r = Sqrt (e)  ";
  check_fusion(model("m = ReduceMean <axes = [-1]> (x)  d = Sub (x, m)  " + root_of_mean +
                     "n = Div (d, r)  a = Mul (n, v)  y = Add (a, v)"),
               {"fused Normalize"}, x);
  check_fusion(model("d = Identity (x)  " + root_of_mean + "i = Div (one, r)  n = Mul (d, i)  y = Mul (v, n)"),
               {"fused Normalize"}, x);
}

TEST_CASE("A signal is normalized over time with its channels innermost", "[fast]") {
  at::manual_seed(10);
  const Model model =
      model_of(R"(g (float[N,C,T] x) => (y) <float tiny = {1e-5}> { m = ReduceMean <axes = [2]> (x)  d = Sub (x, m)
    q = Mul (d, d)  s = ReduceMean <axes = [2]> (q)  e = Add (s, tiny)  r = Sqrt (e)  y = Div (d, r) })",
               17);
  CHECK(fast_operators(model) == Names{"fused Normalize"});
  check_fast_kernels(model, {(noise({2, 300, 83}) + 3).transpose(1, 2)});
}

TEST_CASE("Attention is fused, and a row masked whole is NaN as written", "[fast]") {
  at::manual_seed(5);
  const auto [queries, keys, size] =
      GENERATE(table<int64_t, int64_t, int64_t>({{1, 37, 16}, {9, 9, 5}, {130, 150, 32}}));
  const std::string weights = GENERATE("p = Softmax (b)", "u = Softmax (b)  bad = IsNaN (u)  p = Where (bad, zero, u)");
  CAPTURE(queries, keys, size, weights);
  const Model model = model_of(
      "g (float[] q, float[] k, float[] v, float[] mask) => (y) <float scale = {4}, float zero = {0}> {"
      " t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul (q, t)  d = Div (s, scale)  b = Add (d, mask) " +
      weights + " y = MatMul (p, v) }");
  const Tensor mask = at::zeros({2, 1, queries, keys});
  mask[0].narrow(2, 1, 3).fill_(-HUGE_VAL);
  mask[1].narrow(1, 0, 1).fill_(-HUGE_VAL);
  check_fusion(model, {"Transpose", "fused Attention"},
               {noise({2, 3, queries, size}), noise({2, 3, keys, size}), noise({2, 1, keys, size}), mask});
}

TEST_CASE("Attention whose Softmax is along another axis runs as it is written", "[fast]") {
  at::manual_seed(5);
  const Model model = model_of(
      "g (float[] q, float[] k, float[] v) => (y) { s = MatMul (q, k)  p = Softmax <axis = 1> (s)  y = MatMul (p, v) "
      "}");
  const Values inputs{noise({2, 9, 5}), noise({2, 5, 7}), noise({2, 7, 3})};
  CHECK(declined_operators(model, inputs) == Names{"Attention", "Softmax"});
  check_plans_agree(model, inputs);
}

TEST_CASE("A dynamically quantized product is exact in its integers", "[fast]") {
  at::manual_seed(6);
  const auto [type, depth] = GENERATE(table<at::ScalarType, int64_t>({{at::kChar, 64}, {at::kByte, 1023}}));
  const int64_t lowest = type == at::kChar ? -128 : 0;
  const Model model =
      model_of(R"(g (float[M,K] x) => (y) { q, s, z = DynamicQuantizeLinear (x)  i = MatMulInteger (q, w, z, zeros)
    f = Cast <to = 1> (i)  both = Mul (s, scales)  y = Mul (f, both) })",
               23,
               {{"w", at::randint(lowest, lowest + 256, {depth, 70}, type)},
                {"zeros", at::randint(0, 100, {70}, type)},
                {"scales", at::rand({70})}});
  CHECK(fast_operators(model) == Names{"DynamicQuantizeLinear", "fused QuantizedLinear"});
  check_fast_kernels(model, {noise({13, depth})}, 0);
}

TEST_CASE("Recurrent cells agree in each direction and batch size", "[fast]") {
  at::manual_seed(7);
  const auto [op, gates] =
      GENERATE(table<std::string, int64_t>({{"LSTM <", 4}, {"GRU <", 3}, {"GRU <linear_before_reset = 1, ", 3}}));
  const auto [direction, count, batch] =
      GENERATE(table<std::string, int64_t, int64_t>({{"reverse", 1, 5}, {"bidirectional", 2, 1}}));
  const Model model = model_of(
      text(
          R"(g (float[T,B,7] x, float[D,B,70] h) => (y, last) {{ y, last = {} direction = "{}"> (x, w, r, b, "", h) }})",
          op, direction),
      22,
      {{"w", noise({count, gates * 70, 7}) / 3},
       {"r", noise({count, gates * 70, 70}) / 9},
       {"b", noise({count, gates * 140})}});
  CHECK(fast_operators(model)[0].starts_with("fused"));
  check_fast_kernels(model, {noise({12, batch, 7}), noise({count, batch, 70})});
}

TEST_CASE("Vector functions are accurate over the whole range of float", "[fast]") {
  const std::string op = GENERATE("Exp", "Tanh", "Sigmoid", "Erf", "Gelu", "Elu", "Sqrt", "Softsign", "HardSwish",
                                  "Relu", "Round", "Sin", "Cos", "ThresholdedRelu");
  CAPTURE(op);
  const Tensor magnitudes =
      at::cat({at::logspace(-30, 30, 4001), at::linspace(0, 100, 20001), floats(R"(["inf","nan"])").tensor()});
  const Values x{at::cat({magnitudes, -magnitudes})};
  const Model model = node_model(op, 22, x);
  const Tensor exact = run(Session(model, {.plan = PlanKind::kPlain, .precision = Precision::kFloat64}), x)[0].tensor();
  // Near a zero other than x = 0, and far in Gelu's tail, only the absolute error is small.
  check_equal(run(Session(model), x), {exact.to(at::kFloat)},
              {1e-6, op == "Gelu" || op == "HardSwish" || op == "Sin" || op == "Cos" ? 3e-7 : 1e-37});
}

TEST_CASE("A loop body with branches, reductions and indexing compiles to one kernel", "[fast]") {
  at::manual_seed(8);
  const Model model = model_of(R"(g (float[3,20] start, float[500,20] table, float[20,20] u) => (last, sums, numbers)
    <int64 n = {400}, float zero = {0}, int64[1] axis = {0}> {
    last, sums, numbers = Loop (n, "", start) <body = b (int64 i, bool c, float[3,20] h) => (c, next, total, i) {
      row = Gather (table, i)  p = MatMul (h, w)  q = MatMul (row, u)  a = Add (p, q)  total = ReduceSum (a, axis)
      mean = ReduceMean <keepdims = 0> (row)  positive = Greater (mean, zero)
      next = If (positive) <then_branch = t () => (float[3,20] s) { s = Softmax (a) }, else_branch = e () => (float[3,20] f) { f = Tanh (a) }> }> })",
                               23, {{"w", noise({20, 20}) / 9}});
  const Values inputs{noise({3, 20}), noise({500, 20}), noise({20, 20}) / 5};
  check_fast_kernels(model, inputs);
  struct Counter : Observer {
    int nodes = 0;
    void after(const Node& /*node*/, const Call& /*call*/) override { ++nodes; }
  } counter;
  Session(model).run({{"start", inputs[0]}, {"table", inputs[1]}, {"u", inputs[2]}}, {.observer = &counter});
  CHECK(counter.nodes == 1);
}

TEST_CASE("bfloat16 is used only when it is asked for", "[fast]") {
  at::manual_seed(9);
  const Tensor w = noise({256, 256});
  const Tensor x = noise({16, 256});
  const Model model = model_of("g (float[M,256] x) => (y) { y = MatMul (x, w) }", 23, {{"w", w}});
  const Tensor exact = x.to(at::kDouble).mm(w.to(at::kDouble));
  const auto error = [&](Precision precision) {
    return ((run(Session(model, {.precision = precision}), {x})[0].tensor() - exact).norm() / exact.norm())
        .item<double>();
  };
  CHECK(error(Precision::kModel) < 1e-6);
  CHECK(error(Precision::kBFloat16) < 1e-2);
  // Without the processor's instructions for it, the option changes nothing.
  if (multiplies_bfloat16()) CHECK(error(Precision::kBFloat16) > 1e-4);
}

}  // namespace
}  // namespace rushlight::test
