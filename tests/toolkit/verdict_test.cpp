// What "match" promises, and what must not raise an alarm.
#include <catch2/generators/catch_generators.hpp>

#include "rushlight/parity.h"
#include "rushlight/value_files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace parity;
using enum Verdict;

Verdict verdict_on(const Model& model, const Tensor& x, const Tensor& y, const Options& options = {}) {
  return compare(model, {{"x", x}}, Feeds{{"y", y}}, options).verdict();
}

TEST_CASE("An error just above the stated resolution is noticed, whatever its direction", "[parity]") {
  at::manual_seed(2);
  const at::ScalarType dtype = GENERATE(at::kFloat, at::kHalf);
  const Tensor x = at::randn({16, 256}).to(dtype);
  const Tensor w = (at::randn({256, 64}) / 16).to(dtype);
  const Model model = model_of("g (x) => (y) { p = MatMul (x, w)  y = Tanh (p) }", 21, {{"w", w}});
  const Tensor right = x.to(at::kDouble).mm(w.to(at::kDouble)).tanh();
  const Report report = compare(model, {{"x", x}}, Feeds{{"y", right.to(dtype)}});
  REQUIRE(report.matches());
  const double resolution = report.results.at(0).resolution;
  CHECK(resolution < (dtype == at::kHalf ? 1e-2 : 1e-4));
  for (const Tensor& direction : {at::randn_like(right), at::randn_like(right).sign(), right, at::ones_like(right)}) {
    const Tensor error = direction / direction.norm() * right.norm() * (1.2 * resolution);
    CHECK(verdict_on(model, x, (right + error).to(dtype)) == kMismatch);
  }
}

TEST_CASE("An output that rounding could swamp is inconclusive, and the report says what to dump", "[parity]") {
  const Model model =
      model_of("g (float[2] x) => (y) <float big = {12345.678}> { s = Add (x, big)  y = Sub (s, big) }");
  const Tensor x = floats("[0.0123,0.0045]").tensor();
  const Report report = compare(model, {{"x", x}}, Feeds{{"y", x + 12345.678F - 12345.678F}});
  CHECK((report.verdict() == kInconclusive && !report));
  CHECK(report.results.at(0).dump_next == Names{"s"});
  CHECK_THAT(report.explain(), ContainsSubstring("dump next: 's'"));
  CHECK(verdict_on(model, x, x * NAN) == kMismatch);
  CHECK(verdict_on(model_of("g (x) => (y) { y = Relu (x) }"), x, x, {.atol = {{"", 1}}}) == kInconclusive);
}

TEST_CASE("An infinity in an output is no match, even where the declared type must overflow", "[parity]") {
  const Tensor x = floats("[1,100]").tensor();
  const Report report = compare(model_of("g (x) => (y) { y = Exp (x) }"), {{"x", x}}, Feeds{{"y", x.exp()}});
  CHECK(report.culprits.at(0).cause == Cause::kOverflow);
  CHECK_THAT(report.culprits.at(0).check.worst_element, ContainsSubstring("[1] is inf, expected 2.688"));
}

TEST_CASE("A runtime may keep in float what would overflow in float16", "[parity]") {
  const Model model = model_of("g (x) => (y) { s = Mul (x, x)  m = ReduceMean (s)  r = Sqrt (m)  y = Div (x, r) }");
  const Tensor x = floats("[300,400,500,600]").tensor();
  CHECK(verdict_on(model, x.to(at::kHalf), (x / x.square().mean().sqrt()).to(at::kHalf)) == kMatch);
  CHECK(verdict_on(model, x.to(at::kHalf), at::zeros({4}, at::kHalf)) == kMismatch);
}

TEST_CASE("An overflow at a Cast spoils what follows, but is itself what the model asks for", "[parity]") {
  const Tensor x = floats("[1e6,1]").tensor();
  const Model spoiled = model_of("g (x) => (y) { h = Cast <to = 10> (x)  m = ReduceMax (h)  y = Div (h, m) }");
  CHECK(verdict_on(spoiled, x, of("float16", R"(["nan",0])").tensor()) == kMismatch);
  CHECK(verdict_on(spoiled, x, of("float16", "[1,1e-6]").tensor()) == kMatch);
  CHECK(verdict_on(model_of("g (x) => (y) { y = Cast <to = 10> (x) }"), x, x.to(at::kHalf)) == kMatch);
  CHECK(verdict_on(model_of("g (x) => (y) { y = Sqrt (x) }"), -x, x * NAN) == kInconclusive);
}

TEST_CASE("A hidden near-tie may go either way, and widens no bound", "[parity]") {
  at::manual_seed(3);
  // In exact arithmetic the quotients of 2, 4 and 8 are 1, 2 and 3.
  const Tensor table = at::randn({4, 32});
  const Tensor w = at::randn({5, 5});
  const Model model = model_of(R"(g (x) => (y) <float ln2 = {0.6931472}> {
    l = Log (x)  q = Div (l, ln2)  i = Cast <to = 7> (q)  rows = Gather (table, i)  y = MatMul (w, rows) })",
                               21, {{"table", table}, {"w", w}});
  const Tensor x = floats("[2,3,4,5,8]").tensor();
  const auto with_buckets = [&](const Ints& buckets) { return w.mm(table.index_select(0, int_tensor(buckets))); };
  for (const Ints& buckets : {Ints{1, 1, 2, 2, 3}, {0, 1, 2, 2, 3}, {1, 1, 1, 2, 2}, {0, 1, 1, 2, 2}}) {
    CAPTURE(buckets);
    CHECK(verdict_on(model, x, with_buckets(buckets)) == kMatch);
    CHECK(verdict_on(model, x, with_buckets(buckets) * 1.001) == kMismatch);
  }
  CHECK(verdict_on(model, x, with_buckets({1, 0, 2, 2, 3})) == kMismatch);
  CHECK(verdict_on(model, x, (with_buckets({1, 1, 2, 2, 3}) + with_buckets({0, 1, 2, 2, 3})) / 2) == kMismatch);
}

TEST_CASE("An index must be one of the tied, also behind other nodes", "[parity]") {
  const int64_t rows = GENERATE(1, 40);
  const std::string ending = GENERATE("y = ArgMax <axis = 1> (s)", "i = ArgMax <axis = 1> (s)  y = Identity (i)");
  CAPTURE(rows, ending);
  const Model model = model_of("g (x) => (y) { s = Sigmoid (x)  " + ending + " }");
  const Tensor x = floats("[[0,0,1,0,0,0,0,1]]").tensor().repeat({rows, 1});
  const auto on_index = [&](int64_t index) { return verdict_on(model, x, at::full({rows, 1}, index, at::kLong)); };
  CHECK((on_index(2) == kMatch && on_index(7) == kMatch));
  CHECK((on_index(5) == kMismatch && on_index(-1) == kMismatch));
}

TEST_CASE("TopK may order tied elements either way, but names none twice", "[parity]") {
  const Model model = model_of("g (x) => (y) <int64[1] k = {3}> { s = Sigmoid (x)  v, y = TopK (s, k) }");
  const Tensor x = floats("[1,0,1,2,1]").tensor();
  CHECK(verdict_on(model, x, int_tensor({3, 4, 0})) == kMatch);
  CHECK(verdict_on(model, x, int_tensor({3, 4, 4})) == kMismatch);
  CHECK(verdict_on(model, x, int_tensor({3, 0, 1})) == kMismatch);
}

TEST_CASE("Many small errors of one sign are a fault", "[parity]") {
  at::manual_seed(4);
  const Tensor x = at::randn({8, 4096}).to(at::kHalf);
  const Tensor w = (at::randn({4096, 64}) / 64).to(at::kHalf);
  const Model model = model_of("g (x) => (y) { y = MatMul (x, w) }", 21, {{"w", w}});
  const Tensor right = x.to(at::kDouble).mm(w.to(at::kDouble));
  CHECK(verdict_on(model, x, right.to(at::kHalf)) == kMatch);
  CHECK_THAT(compare(model, {{"x", x}}, Feeds{{"y", (right * 1.003).to(at::kHalf)}}).explain(),
             ContainsSubstring("too large by 0.003"));
  CHECK_THAT(compare(model, {{"x", x}}, Feeds{{"y", (right - 0.003).to(at::kHalf)}}).explain(),
             ContainsSubstring("too low by"));
}

TEST_CASE("Random values must fit their distribution, and a random output is not judged", "[parity]") {
  at::manual_seed(5);
  const Tensor x = at::rand({1000}) / 2 + 0.25;
  const auto on_draw = [&](const std::string& node, const Tensor& drawn) {
    const Model model =
        model_of("g (x) => (y) <float half = {0.5}, bool trains = {1}> { r = " + node + "  y = Neg (r) }");
    return compare(model, {{"x", x}}, Feeds{{"r", drawn}, {"y", -drawn}}).verdict();
  };
  const Tensor uniform = at::rand({1000});
  CHECK(on_draw("Dropout (x, half, trains)", 2 * x * (uniform < 0.5)) == kMatch);
  CHECK(on_draw("Dropout (x, half, trains)", 2 * x) == kMismatch);
  CHECK(on_draw("Dropout (x, half, trains)", x * (uniform < 0.5)) == kMismatch);
  CHECK(on_draw("RandomUniformLike (x)", uniform) == kMatch);
  CHECK(on_draw("RandomUniformLike (x)", x) == kMismatch);
  CHECK(on_draw("RandomNormalLike (x)", at::randn({1000})) == kMatch);
  CHECK(on_draw("RandomNormalLike (x)", uniform) == kMismatch);
  CHECK(on_draw("Bernoulli (x)", (uniform < x).to(at::kFloat)) == kMatch);
  CHECK(on_draw("Bernoulli (x)", at::ones({1000})) == kMismatch);
  CHECK(verdict_on(model_of("g (x) => (y) { y = RandomUniformLike (x) }"), x, uniform) == kInconclusive);
}

TEST_CASE("A quantized model is judged by the spread that flips give", "[parity]") {
  at::manual_seed(6);
  const Tensor x = at::randn({64, 128});
  const Tensor w = at::randn({128, 128}) / 11;
  const Model model = model_of(R"(g (x) => (y) <float s = {0.03}, int8 z = {0}> {
    p = MatMul (x, w)  q = QuantizeLinear (p, s, z)  d = DequantizeLinear (q, s, z)
    m = MatMul (d, w)  r = QuantizeLinear (m, s, z)  y = DequantizeLinear (r, s, z) })",
                               21, {{"w", w}});
  const auto layer = [&](const Tensor& input, float push) {
    return (input.mm(w) / 0.03F + push).round().clamp(-128, 127) * 0.03F;
  };
  const Tensor honest = layer(layer(x, 1e-4F), 0);
  REQUIRE_FALSE(honest.equal(layer(layer(x, 0), 0)));
  CHECK(verdict_on(model, x, honest) == kMatch);
  for (const Tensor& wrong : {honest * 0, honest * 1.02, honest.flip(0), layer(layer(x, -0.5F), -0.5F)})
    CHECK(verdict_on(model, x, wrong) == kMismatch);
}

TEST_CASE("A lower precision is named, and matches if it is allowed", "[parity]") {
  at::manual_seed(7);
  const Tensor x = at::randn({16, 128});
  const Tensor w = at::randn({128, 128}) / 11;
  const Model model = model_of("g (x) => (y) { p = MatMul (x, w)  t = Tanh (p)  y = MatMul (t, w) }", 21, {{"w", w}});
  const auto with_products_in = [&](at::ScalarType dtype) {
    const auto rounded = [&](const Tensor& value) { return value.to(dtype).to(at::kFloat); };
    return rounded(rounded(x).mm(rounded(w)).tanh()).mm(rounded(w));
  };
  const auto cause_of = [&](const Tensor& y) {
    return compare(model, {{"x", x}}, Feeds{{"y", y}}).culprits.at(0).cause;
  };
  CHECK(cause_of(with_products_in(at::kHalf)) == Cause::kLowerPrecision);
  CHECK(cause_of(with_products_in(at::kBFloat16)) == Cause::kLowerPrecision);
  CHECK(cause_of(with_products_in(at::kFloat) * 1.001) == Cause::kWrongResult);
  CHECK(cause_of(with_products_in(at::kFloat).flip(0)) == Cause::kWrongResult);
  for (const Precision allowed : {Precision::kFloat16, Precision::kTF32}) {
    CHECK(verdict_on(model, x, with_products_in(at::kHalf), {.allow = allowed}) == kMatch);
    CHECK(verdict_on(model, x, with_products_in(at::kBFloat16), {.allow = allowed}) == kMismatch);
  }
  CHECK(verdict_on(model, x, with_products_in(at::kBFloat16), {.allow = Precision::kBFloat16}) == kMatch);
  CHECK(verdict_on(model, x, with_products_in(at::kBFloat16) * 1.02, {.allow = Precision::kBFloat16}) == kMismatch);
  // TF32 is only for products.
  CHECK(verdict_on(model_of("g (x) => (y) { y = Tanh (x) }"), x, x.tanh().to(at::kHalf).to(at::kFloat),
                   {.allow = Precision::kTF32}) == kMismatch);
}

TEST_CASE("An approximated Erf and a dump in float64 are no faults", "[parity]") {
  const Tensor x = at::linspace(-5, 5, 1001);
  const Model model = model_of("g (x) => (y) <float one = {1}> { e = Erf (x)  a = Add (e, one)  y = Mul (x, a) }");
  const Tensor rough = x.erf() + 1e-6 * (40 * x).sin();
  CHECK(verdict_on(model, x, x * (rough + 1)) == kMatch);
  // A fused kernel computes y, whatever the runtime shows for the values before it.
  CHECK(compare(model, {{"x", x}}, Feeds{{"e", rough}, {"a", rough + 1}, {"y", x * (x.erf() + 1)}}).matches());
  const Tensor wide = x.to(at::kDouble) * (x.to(at::kDouble).erf() + 1);
  CHECK(verdict_on(model, x, wide) == kMatch);
  CHECK(verdict_on(model, x, wide * 1.001) == kMismatch);
  const Model counting = model_of("g (x) => (y) { y = Size (x) }");
  CHECK(verdict_on(counting, x, at::scalar_tensor(1001, at::kDouble)) == kMatch);
  CHECK(verdict_on(counting, x, at::scalar_tensor(1001.5, at::kDouble)) == kMismatch);
}

TEST_CASE("A reproducer is tried on the suspect", "[parity]") {
  const Model model = model_of("g (float[2] x) => (y) { a = Sin (x)  y = LeakyRelu <alpha = 0.5> (a) }");
  const size_t least_nodes = GENERATE(1, 2);
  const Runtime runtime = [&](Model given, const Feeds& feeds) {
    if (given.graph.nodes.size() >= least_nodes) given.graph.nodes.back().attributes.clear();
    return Session(given).run(feeds);
  };
  const Finding culprit = compare(model, {{"x", floats("[1,-1]")}}, runtime).culprits.at(0);
  CHECK((culprit.attributes == Names{"alpha=0.5"} && culprit.opset == 23));
  const TemporaryFolder folder;
  CHECK(write_reproducer(culprit, folder / "tried", runtime).shows_fault == (least_nodes == 1));
  CHECK(write_reproducer(culprit, folder / "untried", Dump({})).shows_fault == std::nullopt);
}

TEST_CASE("Two values for one name must agree, and no output is left over", "[parity]") {
  const Model model = model_of("g (x) => (y, y) { y = Neg (x) }");
  const Value right = floats("[-1]");
  const TemporaryFolder folder;
  const auto judge_file = [&](const Value& second) {
    save_npz(folder / "twice.npz", {{"arr_0", right}, {"arr_1", second}});
    return compare(model, {{"x", floats("[1]")}}, Dump::load(folder / "twice.npz", model));
  };
  CHECK(judge_file(right).matches());
  CHECK_THROWS_WITH(judge_file(floats("[2]")), ContainsSubstring("two values for 'y'"));
  CHECK_THROWS_WITH(Dump::of_outputs(model, {floats("[2]"), right}), ContainsSubstring("two values for 'y'"));
  CHECK_THROWS_WITH(Dump::of_outputs(model, {right, right, right}), ContainsSubstring("gave 3 outputs"));
}

TEST_CASE("A tiny probability matches if it needs no allowance for approximation", "[parity]") {
  const Model model = model_of("g (x) => (y) { y = Sigmoid (x) }");
  const Tensor x = floats("[-11,-12]").tensor();
  CHECK(verdict_on(model, x, x.sigmoid()) == kMatch);
  CHECK(verdict_on(model, x, x.sigmoid() + 1e-6) == kInconclusive);
}

TEST_CASE("An infinity may be cast to any integer, and a number only to its own", "[parity]") {
  const int type = GENERATE(3, 7, 12);
  const Model model = model_of(text("g (x) => (y) {{ y = Cast <to = {}> (x) }}", type));
  const Tensor x = at::tensor({-HUGE_VALF, 2.5F});
  const auto cast = [&](const char* numbers) { return floats(numbers).tensor().to(dtype_of(ElementType(type))); };
  const Report report = compare(model, {{"x", x}}, Feeds{{"y", cast("[77,2]")}});
  CHECK(report.matches());
  CHECK_THAT(report.explain(), ContainsSubstring("leaves open"));
  CHECK(verdict_on(model, x, cast("[77,3]")) == kMismatch);
}

TEST_CASE("What is computed from a cast infinity is open too", "[parity]") {
  const Model model = model_of("g (x) => (y) <int64 n = {16}> { i = Cast <to = 7> (x)  y = Add (i, n) }");
  const auto verdict = [&](const char* y) {
    const Feeds dump{{"i", ints("[-2147483648,2]")}, {"y", ints(y)}};
    return compare(model, {{"x", at::tensor({-HUGE_VALF, 2.5F})}}, dump).verdict();
  };
  CHECK(verdict("[-2147483648,18]") == kMatch);
  CHECK(verdict("[-2147483648,19]") == kMismatch);
}

TEST_CASE("An exact half is no near-tie", "[parity]") {
  const Model model = model_of("g (x) => (y) <float s = {0.5}> { y = QuantizeLinear (x, s) }");
  CHECK(verdict_on(model, floats("[1.25]").tensor(), of("uint8", "[3]").tensor()) == kMismatch);
}

}  // namespace
}  // namespace rushlight::test
