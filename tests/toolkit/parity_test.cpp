#include "rushlight/parity.h"

#include <catch2/generators/catch_generators.hpp>

#include "rushlight/files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace parity;

// A small network, and its values as libtorch computes them, with a hook to plant a fault.
struct Network {
  Tensor x;
  Tensor w;
  Tensor v;
  Model model;

  Network() {
    at::manual_seed(1);
    x = at::randn({8, 96});
    w = at::randn({96, 64}) / 8;
    v = at::randn({64, 10}) / 8;
    model = model_of("g (float[N,96] x) => (y) { p = MatMul (x, w)  t = Tanh (p)  q = MatMul (t, v)  y = Softmax (q) }",
                     21, {{"w", w}, {"v", v}});
  }

  Feeds values(const std::string& faulty = "", const std::function<Tensor(const Tensor&)>& fault = {}) const {
    Feeds all;
    const auto keep = [&](const std::string& name, const Tensor& value) {
      return (all[name] = name == faulty ? fault(value) : value).tensor();
    };
    keep("y", keep("q", keep("t", keep("p", x.mm(w)).tanh()).mm(v)).softmax(1));
    return all;
  }

  Report judge(const Suspect& suspect, const Options& options = {}) const {
    return compare(model, {{"x", x}}, suspect, options);
  }
};

Tensor slightly_off(const Tensor& x) { return x * 1.001; }

std::string culprits_of(const Report& report) {
  return join(report.culprits, "; ",
              [](const Finding& culprit) { return text("{} in {}", name_of(culprit.cause), culprit.check.node); });
}

bool has_note(const Report& report, Cause cause) { return std::ranges::contains(report.notes, cause, &Finding::cause); }

TEST_CASE("Honest rounding matches, with all values or only the outputs", "[parity]") {
  const Network network;
  const Report report = network.judge(network.values());
  INFO(report);
  CHECK(report.matches());
  CHECK(report.values_checked == 4);
  CHECK(network.judge(Feeds{{"y", network.values()["y"]}}).matches());
  CHECK(network.judge(Variant{}).matches());
}

TEST_CASE("A faulty node is the only culprit, and its fault has a cause", "[parity]") {
  const Network network;
  const std::string node = GENERATE("p", "t", "q", "y");
  const auto blame = [&](const std::function<Tensor(const Tensor&)>& fault) {
    return culprits_of(network.judge(network.values(node, fault)));
  };
  CHECK(blame(slightly_off) == "wrong result in " + node);
  CHECK(blame([](const Tensor& x) { return x.to(at::kHalf).to(at::kFloat); }) == "lower precision in " + node);
  CHECK(blame([](const Tensor& x) { return x.index_fill(0, int_tensor({2}), NAN); }) == "first NaN in " + node);
  CHECK(blame([](const Tensor& x) { return x.narrow(0, 0, 3); }) == "shape in " + node);
}

TEST_CASE("Error from above counts as inherited", "[parity]") {
  const Network network;
  const Report report = network.judge(network.values("t", slightly_off));
  const Check& product = report.checks.at(2);
  CHECK(product.local.relative < 1e-6);
  CHECK(std::abs(product.inherited - 1e-3) < 1e-5);
  CHECK(report.culprits.at(0).producers == Names{"p"});
  CHECK(report.culprits.at(0).consumers == Names{"q"});
}

TEST_CASE("A sparse dump blames a region, and says what to dump next", "[parity]") {
  const Network network;
  Feeds values = network.values("t", slightly_off);
  const Finding culprit = network.judge(Feeds{{"p", values["p"]}, {"y", values["y"]}}).culprits.at(0);
  CHECK(culprit.region == Names{"t", "q", "y"});
  CHECK(culprit.dump_next == Names{"t", "q"});

  const TemporaryFolder folder;
  culprit.save_reproducer(folder.path());
  CHECK(Model::load(folder / "model.onnx").graph.nodes.size() == 3);
  CHECK(run_case(folder.path()).status == CaseResult::Status::kPass);
  check_equal({load_proto_value(folder / "test_data_set_0/output_0.pb").value}, {network.values()["y"]});
  CHECK_THROWS_WITH(culprit.save_reproducer(folder.path()), ContainsSubstring("will not be overwritten"));
}

TEST_CASE("Nothing passes for lack of evidence", "[parity]") {
  const Network network;
  Feeds values = network.values();
  CHECK(network.judge(Feeds{{"p", values["p"]}}).failures == Names{"output 'y' is missing"});
  CHECK(network.judge(Feeds{{"other", values["y"]}}).failures.back() == "there is nothing to compare");
  CHECK(culprits_of(network.judge(Feeds{{"y", values["y"].tensor().to(at::kInt)}})) == "dtype in y");
  values["x"] = network.x + 1;
  CHECK_THAT(network.judge(values).explain(), ContainsSubstring("made from another input 'x'"));

  const Model passing = model_of("g (int64[1] x) => (x) { y = Neg (x) }");
  CHECK_FALSE(
      compare(passing, {{"x", ints("[9007199254740993]")}}, Feeds{{"x", ints("[9007199254740992]")}}).matches());
}

TEST_CASE("Fixed bounds replace the derived ones", "[parity]") {
  const Network network;
  const Feeds values = network.values("t", slightly_off);
  CHECK(network.judge(values, {.rtol = {{"t", 2e-3}}}).matches());
  CHECK(culprits_of(network.judge(values, {.atol = {{"", 1e-4}}})) == "wrong result in t");
  CHECK_THAT(network.judge(values, {.atol = {{"y", 1e-6}, {"t", 1}}}).explain(),
             ContainsSubstring("output 'y' is out of its fixed bound"));
  CHECK_THROWS_WITH(network.judge(values, {.atol = {{"typo", 1}}}), ContainsSubstring("no such value"));
}

TEST_CASE("Near-ties, amplified rounding and random numbers are nobody's fault", "[parity]") {
  // In float both sums are 1, and in float64 the second is larger.
  const Model tie = model_of("g (float[3] a, float[3] b) => (y) { s = Add (a, b)  t = Tanh (s)  y = ArgMax (t) }");
  const Feeds close{{"a", floats("[1,1.0000001,0]")}, {"b", floats("[1e-8,0,0]")}};
  for (const char* answer : {"[0]", "[1]"}) CHECK(compare(tie, close, Feeds{{"y", ints(answer)}}).matches());
  CHECK(culprits_of(compare(tie, close, Feeds{{"y", ints("[2]")}})) == "wrong result in y");

  const Model quantizer = model_of("g (float[2] x) => (y) <float s = {0.1}> { y = QuantizeLinear (x, s) }");
  const Feeds halves{{"x", floats("[0.25,0.42]")}};
  CHECK(has_note(compare(quantizer, halves, Feeds{{"y", of("uint8", "[3,4]")}}), Cause::kNearTie));
  CHECK(compare(quantizer, halves, Feeds{{"y", of("uint8", "[2,4]")}}).matches());
  CHECK_FALSE(compare(quantizer, halves, Feeds{{"y", of("uint8", "[2,5]")}}).matches());

  const Model cancelling =
      model_of("g (float[1] x) => (y) <float big = {12345.678}> { s = Add (x, big)  y = Sub (s, big) }");
  const Report amplified = compare(cancelling, {{"x", floats("[0.0123]")}},
                                   Feeds{{"y", floats("[0.0123]").tensor() + 12345.678F - 12345.678F}});
  CHECK((amplified.culprits.empty() && has_note(amplified, Cause::kAmplifiedRounding)));

  const Model random = model_of("g (float[2] x) => (y) { r = RandomUniformLike (x)  y = Neg (r) }");
  const Feeds x{{"x", floats("[0,0]")}};
  const Report drawn = compare(random, x, Feeds{{"r", floats("[0.5,0.25]")}, {"y", floats("[-0.5,-0.25]")}});
  CHECK((drawn.matches() && has_note(drawn, Cause::kRandom)));
  CHECK(culprits_of(compare(random, x, Feeds{{"r", floats("[0.5,0.25]")}, {"y", floats("[0.5,0.25]")}})) ==
        "wrong result in y");
  CHECK_FALSE(compare(random, x, Feeds{{"y", floats("[0.5,0.25]")}}).matches());
}

TEST_CASE("The judge follows values into loops, branches and functions", "[parity]") {
  const Model model = model_of(R"(g (float[2] x) => (y) <int64 n = {2}, bool yes = {1}> {
    y = Loop (n, yes, x) <body = b (int64 i, bool c, float[2] s) => (c, r) {
      d = Add (s, s)
      r = If (c) <then_branch = t () => (m) { m = Neg (d) }, else_branch = e () => (m) { m = Abs (d) }> }> })");
  const Feeds x{{"x", floats("[1,2]")}};
  const Feeds values{{"d@0", floats("[2,4]")},
                     {"m@0", floats("[-2,-4]")},
                     {"d@1", floats("[-4,-8]")},
                     {"m@1", floats("[4,9]")},
                     {"y", floats("[4,9]")}};
  const Report report = compare(model, x, values);
  CHECK(culprits_of(report) == "wrong result in m");
  CHECK(report.culprits.at(0).check.value == "m@1");
  CHECK(compare(model, x, Variant{{.plan = PlanKind::kPlain}}).values_checked == 7);

  const Model scan = Model::load(source_folder() / "models/scan.onnx");
  const Feeds prices{{"prices", floats("[4,8,0]")}};
  CHECK(compare(scan, prices, Variant{{.plan = PlanKind::kPlain}}).matches());
  CHECK(culprits_of(compare(scan, prices, Feeds{{"surprise@2", floats("-4")}, {"averages", floats("[4,6,4]")}})) ==
        "wrong result in surprise");

  const auto calling = [](const std::string& op) {
    return model_of(text(
        R"(g (float[2] x) => (y) {{ y = local.F (x) }} <domain: "local", opset_import: ["" : 21]> F (a) => (b) {{ h = {} (a)  b = Exp (h) }})",
        op));
  };
  CHECK(culprits_of(compare(calling("Sin"), x, Variant{{.plan = PlanKind::kPlain}, calling("Cos")})) ==
        "wrong result in F/Sin");
}

TEST_CASE("An overflow in float16 is named, with the nodes to keep in float32", "[parity]") {
  const Model model = model_of(
      "g (float[4] x) => (y) { h = Relu (x)  s = Mul (h, h)  m = ReduceMean (s)  r = Sqrt (m)  y = Div (x, r) }");
  const Variant half{{.precision = Precision::kFloat16}};
  const Report report = compare(model, {{"x", floats("[300,400,500,600]")}}, half);
  CHECK(culprits_of(report) == "overflow in s");
  CHECK(report.keep_float32 == Names{"s", "m", "r"});
  const Report small = compare(model, {{"x", floats("[0.3,0.4,0.5,0.6]")}}, half);
  CHECK((small.matches() && small.keep_float32 == Names{}));
}

TEST_CASE("A fault that exposing hides is narrowed down", "[parity]") {
  const Model model =
      model_of("g (float[4] x) => (y) { a = Sin (x)  b = Neg (a)  c = Exp (b)  d = Cos (c)  y = Abs (d) }");
  // It fuses Neg and Exp wrongly, unless the value between them is wanted.
  const Runtime runtime = [](Model given, const Feeds& feeds) {
    if (!std::ranges::contains(given.graph.outputs, "b", &ValueInfo::name)) given.graph.nodes[1].op_type = "Identity";
    return Session(given).run(feeds);
  };
  const Report report = compare(model, {{"x", floats("[1,2,3,4]")}}, runtime);
  CHECK(culprits_of(report) == "wrong result in c");
  CHECK(report.culprits.at(0).region == Names{"b", "c"});
  CHECK_THROWS_WITH(compare(model, {{"x", floats("[1,2,3,4]")}}, command_runtime("echo sorry; false")),
                    ContainsSubstring("status 1:\nsorry"));
}

}  // namespace
}  // namespace rushlight::test
