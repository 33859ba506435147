// What the fast plan promises of its arithmetic.
#include <catch2/generators/catch_generators.hpp>
#include <numbers>

#include "tests/support.h"

namespace rushlight::test {
namespace {

Tensor convolve(const Tensor& x, const Tensor& w, int64_t pad = 1) {
  const Model model = model_of(
      text("g (float[N,C,H,W] x) => (y) {{ y = Conv <pads = [{0}, {0}, {0}, {0}]> (x, w) }}", pad), 21, {{"w", w}});
  return run(Session(model), {x})[0].tensor();
}

Tensor exactly_convolved(const Tensor& x, const Tensor& w) {
  return at::conv2d(x.to(at::kDouble), w.to(at::kDouble), {}, 1, at::IntArrayRef{1});
}

// From 1 down to 10^-decades, evenly in the exponent.
Tensor sizes(at::IntArrayRef shape, double decades) { return at::pow(10, at::rand(shape) * -decades); }

std::map<std::string, Tensor> images_of(int64_t channels) {
  const Ints shape{1, channels, 29, 34};
  const Ints plane{1, 1, 29, 34};
  const Tensor x = at::randn(shape);
  return {{"normal", x},
          {"rectified", x.relu()},
          {"sparse", x * (at::rand(shape) < 0.05)},
          {"holes", x * (at::rand(plane) < 0.3)},
          {"one channel", x * (at::arange(channels) == 3).view({-1, 1, 1})},
          {"no-data pixels", x.masked_fill(at::rand(plane) < 0.01, -1e9)},
          {"small outliers", x + (at::rand(shape) < 0.001) * 1000 * sizes(shape, 2)},
          {"wide pixels", x * sizes(plane, 3)},
          {"wide elements", x * sizes(shape, 12)},
          {"wide channels", x * sizes({channels, 1, 1}, 8)},
          {"a steep ramp", x * at::pow(3, at::arange(34.0))},
          {"tiny", x * sizes(plane, 6) * 1e-24}};
}

std::map<std::string, Tensor> filters_of(int64_t channels) {
  const Ints shape{24, channels, 3, 3};
  const Tensor w = at::randn(shape);
  return {{"normal", w},
          {"positive", w.abs()},
          {"heavy tails", w * at::randn(shape).exp()},
          {"pruned", w * (at::rand(shape) < 0.3)},
          {"wide channels", w * sizes({channels, 1, 1}, 8)},
          {"wide filters", w * sizes({24, 1, 1, 1}, 8)},
          {"a strong centre", w * (at::arange(9) == 4).view({3, 3}).mul(30).add(1)},
          {"an unused tap", w * (at::arange(9) != 4).view({3, 3})},
          {"diagonal", w * (at::eye(24, channels).view({24, channels, 1, 1}) + 1e-4)}};
}

TEST_CASE("A convolution's error is at most 1e-4 of its own window's terms", "[fast]") {
  const int64_t channels = GENERATE(16, 40, 200);
  at::manual_seed(static_cast<uint64_t>(channels));
  for (const auto& [filter, w] : filters_of(channels)) {
    for (const auto& [image, x] : images_of(channels)) {
      const Tensor error = (convolve(x, w) - exactly_convolved(x, w)).abs();
      const auto worst = (error / (exactly_convolved(x.abs(), w.abs()) + 1e-38)).max().item<double>();
      CAPTURE(channels, filter, image);
      CHECK(worst <= 1e-4);
    }
  }
}

TEST_CASE("A filter gives 0 where only its pruned channels are lit", "[fast]") {
  at::manual_seed(0);
  const Tensor w = at::randn({32, 64, 3, 3});
  w[7].slice(0, 10, 14).zero_();
  const Tensor x = (at::rand({1, 64, 24, 24}) < 0.0005).to(at::kFloat) * 5;
  x.slice(1, 10, 14).uniform_(0.5, 1.5);
  const Tensor has_no_terms = exactly_convolved(x.abs(), w.abs()) == 0;
  CHECK(has_no_terms.any().item<bool>());
  CHECK(convolve(x, w).masked_select(has_no_terms).abs().max().item<float>() == 0);
}

TEST_CASE("An ordinary image goes through Winograd, but for the tiles near an outlier", "[fast]") {
  at::manual_seed(0);
  const Tensor w = at::randn({32, 32, 3, 3});
  const Tensor x = at::randn({1, 32, 24, 24}).relu();
  x.select(2, 0).select(2, 0).fill_(1e9);
  // A direct sum is the same wherever its window lies. Winograd's depends on the window's place in its tile.
  const Tensor whole = convolve(x, w, 0).slice(3, 1);
  const Tensor shifted = convolve(x.slice(3, 1), w, 0);
  CHECK((whole != shifted).to(at::kFloat).mean().item<float>() > 0.5);
  check_equal({whole}, {shifted}, {0, 1e-3});
}

TEST_CASE("A convolution of whole numbers is exact, and that of a flat image is flat", "[fast]") {
  at::manual_seed(0);
  const Tensor x = at::randint(256, {1, 32, 24, 24}, at::kFloat);
  for (const Tensor& w : {at::ones({16, 32, 3, 3}), at::randint(1, 9, {16, 32, 3, 3}, at::kFloat) / 16})
    check_equal({convolve(x, w)}, {exactly_convolved(x, w).to(at::kFloat)}, {0, 0});
  const Tensor flat = convolve(at::full({1, 32, 24, 24}, 114.3), at::randn({16, 32, 3, 3}), 0);
  CHECK(flat.amax({2, 3}).equal(flat.amin({2, 3})));
}

TEST_CASE("The mean of equal numbers is that number, and they normalize to 0", "[fast]") {
  const auto [op, is_mean] =
      GENERATE(table<std::string, bool>({{"AveragePool <kernel_shape = [7, 7]> (c)", true},
                                         {"AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)", true},
                                         {"GlobalAveragePool (c)", true},
                                         {"ReduceMean <axes = [2, 3]> (c)", true},
                                         {"ReduceMean <axes = [-1]> (c)", true},
                                         {"Mean (c, c, c)", true},
                                         {R"(Resize <mode = "linear"> (c, "", scales))", true},
                                         {R"(Resize <mode = "cubic"> (c, "", scales))", true},
                                         {"LayerNormalization <epsilon = 1e-12> (c, row)", false},
                                         {"MeanVarianceNormalization (c)", false},
                                         {"InstanceNormalization (c, ones, zeros)", false}}));
  // After a convolution the channels are innermost. A small image goes through a compiled program.
  const std::string source = GENERATE("Abs (x)", "Conv (x, same)");
  const int64_t side = GENERATE(7, 93);
  const Model model = model_of(text("g (float[1,3,S,S] x) => (y) {{ c = {}  y = {} }}", source, op), 17,
                               {{"same", at::eye(3).view({3, 3, 1, 1})},
                                {"ones", at::ones({3})},
                                {"scales", floats("[1, 1, 1.37, 0.6]")},
                                {"zeros", at::zeros({3})},
                                {"row", at::ones({side})}});
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast)});
  for (const float number : {1.0F, 0.1F, 0.7603476F, 191.23572F}) {
    CAPTURE(op, source, side, number);
    CHECK((run(session, {at::full({1, 3, side, side}, number)})[0].tensor() == (is_mean ? number : 0))
              .all()
              .item<bool>());
  }
}

TEST_CASE("A function stays in its range", "[fast]") {
  const Tensor near_peaks =
      (at::arange(-60, 60).unsqueeze(1) * (std::numbers::pi / 2) + at::linspace(-1e-3, 1e-3, 500)).to(at::kFloat);
  for (const char* op : {"Sin", "Cos", "Tanh", "Erf", "Sigmoid"}) {
    CAPTURE(op);
    CHECK(run(Session(node_model(op, 21, {near_peaks})), {near_peaks})[0].tensor().abs().max().item<float>() <= 1);
  }
}

TEST_CASE("A scale is not folded into weights that it would spoil", "[fast]") {
  const auto product = [](const Tensor& x, const Tensor& w, double scale) {
    return run(Session(model_of("g (float[1,K] x) => (y) { p = MatMul (x, w)  y = Mul (p, s) }", 21,
                                {{"w", w}, {"s", at::scalar_tensor(scale)}})),
               {x});
  };
  const Tensor w = floats("[[0.3], [0.7]]").tensor();
  check_equal(product(at::full({1, 2}, 1e-30), w * 1e-4, 1e38), {floats("[[1e4]]")});
  check_equal(product(at::full({1, 2}, 1e-20), at::cat({w * 1e20, w}, 1), 1e25), {floats("[[1e25, 1e5]]")});
  check_equal(product(at::full({1, 2}, 1e30), w * 1e-25, 1e-25), {floats("[[1e-20]]")}, {1e-5, 0});
  check_equal(product(at::ones({1, 49}), at::ones({49, 1}), 1.0 / 49), {at::full({1, 1}, 49.0F * (1.0F / 49))}, {0, 0});
}

TEST_CASE("Half-precision values stay in float between nodes, and round at Casts and outputs", "[fast]") {
  const auto result = [](const std::string& type, const std::string& body, const std::string& x,
                         PlanKind plan = PlanKind::kFast) {
    const Model model = model_of(text("g ({}[1,2] x) => (y) {{ {} }}", type, body), 17, {{"one", of(type, "1")}});
    return run(Session(model, {.plan = plan}), {of(type, x)});
  };
  const std::string rms = "p = Mul (x, x)  r = Reshape (p, shape)  v = ReduceMean (r)  s = Sqrt (v)  y = Div (x, s)";
  check_equal(result("float16", "shape = Shape (x) " + rms, "[[1000,-1000]]"), {of("float16", "[[1,-1]]")});
  check_equal(result("float16", "shape = Shape (x) " + rms, "[[1000,-1000]]", PlanKind::kPlain),
              {of("float16", "[[0,0]]")});
  // 2049 is no float16, and 257 no bfloat16.
  check_equal(result("float16", "a = Add (x, one)  y = Sub (a, x)", "[[2048,4]]"), {of("float16", "[[1,1]]")});
  check_equal(result("bfloat16", "a = Add (x, one)  y = Sub (a, x)", "[[256,4]]"), {of("bfloat16", "[[1,1]]")});
  check_equal(result("float16", "y = Add (x, one)", "[[2048,4]]"), {of("float16", "[[2048,5]]")}, {0, 0});
  check_equal(result("float16", "a = Add (x, one)  c = Cast <to = 10> (a)  y = Sub (c, x)", "[[2048,4]]"),
              {of("float16", "[[0,1]]")});
  check_equal(result("float16", "a = Add (x, one)  y = Cast <to = 1> (a)", "[[2048,4]]"), {floats("[[2049,5]]")},
              {0, 0});
  check_equal(result("float16", "a = Add (x, one)  s = SequenceConstruct (a)  y = ConcatFromSequence <axis = 0> (s)",
                     "[[2,4]]"),
              {of("float16", "[[3,5]]")});
}

TEST_CASE("A Cast to float16 and back is one step, which rounds every tie and limit as the standard does", "[fast]") {
  const Model model = model_of("g (float[N] x) => (y) { h = Cast <to = 10> (x)  f = Cast <to = 1> (h)  y = Neg (f) }");
  CHECK(fast_operators(model) == Names{"fused Pointwise"});
  const Tensor halves = at::arange(INT16_MIN, INT16_MAX, at::kShort).view(at::kHalf).to(at::kFloat);
  const Tensor ties =
      at::cat({(halves.slice(0, 1) + halves.slice(0, 0, -1)) / 2, floats("[65520,-65520,1e30]").tensor()});
  const Tensor x = at::cat({halves, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)});
  check_equal(run(Session(model), {x}), {-x.to(at::kHalf).to(at::kFloat)}, {0, 0});
  check_equal(run(Session(model_of("g (float[N] x) => (y) { y = Cast <to = 10> (x) }")), {x}), {x.to(at::kHalf)},
              {0, 0});
}

TEST_CASE("Half-precision constants are folded in float", "[fast]") {
  const Model model =
      model_of("g (float16[2] x) => (y) { s = Mul (c, c)  t = Transpose (s)  r = Sqrt (t)  y = Add (x, r) }", 21,
               {{"c", of("float16", "[1000, -3]")}});
  const Session session(model);
  check_equal(run(session, {of("float16", "[1, 1]")}), {of("float16", "[1001, 4]")}, {0, 0});
  CHECK(std::ranges::none_of(session.nodes(), [](const Node* node) { return node->is("Transpose"); }));
}

TEST_CASE("A half-precision network gets the fused kernels, and its table stays small", "[fast]") {
  const Tensor table = at::randn({300, 300}, at::kHalf);
  const Model model = model_of("g (int64[N] i) => (y) { e = Gather (table, i)  p = MatMul (e, table)  y = Relu (p) }",
                               21, {{"table", table}});
  CHECK(fast_operators(model) == Names{"Gather", "Cast", "fused Linear", "Cast"});
  check_equal(run(Session(model), {ints("[7]")}),
              {table.slice(0, 7, 8).to(at::kDouble).mm(table.to(at::kDouble)).relu().to(at::kHalf)}, {1e-3, 1e-3});
}

}  // namespace
}  // namespace rushlight::test
