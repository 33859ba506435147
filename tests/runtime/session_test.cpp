#include <ATen/Parallel.h>

#include <thread>

#include "tests/support.h"

namespace rushlight::test {
namespace {

TEST_CASE("Inputs are checked for name, type, rank and fixed dimensions", "[runtime]") {
  const Session session(model_of("g (float[N,2] x) => (y) { y = Neg (x) }"));
  CHECK_THROWS_WITH(session.run({}), "input 'x' (float[N,2]) is missing");
  CHECK_THROWS_WITH(session.run({{"X", floats("[[1,2]]")}}), "the model has no input 'X'; it takes 'x'");
  CHECK_THROWS_WITH(run(session, {ints("[[1,2]]")}), "input 'x': the model declares float[N,2], but got int64[1,2]");
  CHECK_THROWS_WITH(run(session, {floats("[1,2]")}), ContainsSubstring("got float[2]"));
  CHECK_THROWS_WITH(run(session, {floats("[[1,2,3]]")}), ContainsSubstring("got float[1,3]"));
  check_equal(run(session, {at::zeros({0, 2})}), {at::zeros({0, 2})});
}

TEST_CASE("An initializer that is also an input is a default", "[runtime]") {
  const Session session(
      model_of("g (float[1] x, float[1] w) => (y) { v = Neg (w)  y = Add (x, v) }", 23, {{"w", floats("[10]")}}));
  check_equal(session.run({{"x", floats("[1]")}}), {floats("[-9]")});
  check_equal(session.run({{"x", floats("[1]")}, {"w", floats("[3]")}}), {floats("[-2]")});
  check_equal(session.run({{"x", floats("[1]")}}), {floats("[-9]")});
}

TEST_CASE("All unsupported operators are reported at once", "[runtime]") {
  CHECK_THROWS_WITH(
      Session(model_of("g (float x) => (y) { t = Foo (x)  y = local.Bar (t) }", 18)),
      ContainsSubstring("Foo (domain ai.onnx, opset 18)") && ContainsSubstring("Bar (domain local, opset 1)"));
  Model model = model_of("g (float x) => (y) { y = Neg (x) }", 99);
  CHECK_THROWS_WITH(Session(model), ContainsSubstring("opset 99 of domain ai.onnx is newer than 29"));
  model.opsets[""] = 27;
  model.ir_version = 99;
  check_model(model, {floats("1")}, {floats("-1")});
}

TEST_CASE("Invalid graphs are refused with the cause", "[runtime]") {
  const auto load = [](const std::string& nodes) { return Session(model_of("g (float x) => (y) { " + nodes + " }")); };
  CHECK_THROWS_WITH(load("y = Neg (z)"), ContainsSubstring("'z' is not an input"));
  CHECK_THROWS_WITH(load("y = Neg (x)  y = Abs (x)"), ContainsSubstring("'y' is defined twice"));
  CHECK_THROWS_WITH(load("y = Neg (t)  t = Abs (y)"), ContainsSubstring("cycle"));
  CHECK_THROWS_WITH(load("y = Add (x)"), ContainsSubstring("input 'B' is required"));
  CHECK_THROWS_WITH(load("y = Elu <alpha = 1> (x)"), ContainsSubstring("attribute 'alpha' must be FLOAT, not INT"));
  CHECK_THROWS_WITH(
      Session(model_of(R"(g (float x) => (y) { y = local.F (x) } <domain: "local"> F (a) => (b) { b = local.F (a) })")),
      ContainsSubstring("calls itself"));
  check_equal(run(load("y = Neg (t)  t = Abs (x)"), {floats("2")}), {floats("-2")});
}

TEST_CASE("An error names the node, its path and its inputs", "[runtime]") {
  const Session session(model_of(R"(g (int64 n, int64[2] x) => (y) {
    [outer] y = Loop (n, "") <body = b (int64 i, bool c) => (c, item) { [pick] item = Gather (x, i) }> })"));
  CHECK_THROWS_WITH(run(session, {ints("3"), ints("[5,6]")}),
                    "node 'outer' (Loop) on int64[], none: iteration 2: node 'pick' (Gather) on int64[2], int64[]: "
                    "index 2 is out of range for an axis of size 2");
  check_equal(run(session, {ints("2"), ints("[5,6]")}), {ints("[5,6]")});
}

TEST_CASE("Operands of different types are not promoted", "[runtime]") {
  const Values inputs{floats("1"), ints("1")};
  CHECK_THROWS_WITH(run(Session(node_model("Add", 14, inputs)), inputs),
                    ContainsSubstring("must have the same element type"));
}

TEST_CASE("Local functions nest, pass attributes on, and may return an input", "[runtime]") {
  const Model model =
      model_of(R"(g (float[2] x) => (a, b, c) { a, b = local.Outer <slope = 0.5> (x)  c = local.Inner (x) }
    <domain: "local", opset_import: ["" : 16]> Outer <slope> (x) => (y, x) { y = local.Inner <k: float = @slope> (x) }
    <domain: "local", opset_import: ["" : 16]> Inner <k: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @k> (x) })");
  check_model(model, {floats("[-4,1]")}, {floats("[-2,1]"), floats("[-4,1]"), floats("[-1,1]")});
}

TEST_CASE("Results share no memory with inputs, weights, caches or each other", "[runtime]") {
  const Session session(
      model_of("g (float[2] x) => (x, w, s, t, t) { s = Shape (x)  t = Neg (x) }", 23, {{"w", floats("[7]")}}));
  const Value x = floats("[1,2]");
  const Values expected{floats("[1,2]"), floats("[7]"), ints("[2]"), floats("[-1,-2]"), floats("[-1,-2]")};
  for (int round = 0; round < 3; ++round) {
    const Values results = run(session, {x});
    for (size_t i = 0; i < results.size(); ++i) {
      check_equal({results[i]}, {expected[i]});
      results[i].tensor().zero_();
    }
  }
}

TEST_CASE("Outputs go to their destinations, even if those are inputs", "[runtime]") {
  const Session session(model_of("g (float[2] a, float[2] b) => (c, d) { c = Identity (b)  d = Identity (a) }"));
  const Feeds feeds{{"a", floats("[1,2]")}, {"b", floats("[3,4]")}};
  const auto into = [&](Feeds destinations) { return session.run(feeds, {.destinations = std::move(destinations)}); };
  into({{"c", feeds.at("a")}, {"d", feeds.at("b")}});
  check_equal({feeds.at("a"), feeds.at("b")}, {floats("[3,4]"), floats("[1,2]")});
  check_equal(into({{"c", feeds.at("a")}}), {floats("[1,2]"), floats("[3,4]")});

  CHECK_THROWS_WITH(into({{"e", floats("[0,0]")}}), ContainsSubstring("no output 'e'"));
  CHECK_THROWS_WITH(into({{"c", floats("[0]")}}), ContainsSubstring("its destination is float[1]"));
  CHECK_THROWS_WITH(into({{"c", ints("[0,0]")}}), ContainsSubstring("its destination is int64[2]"));
  CHECK_THROWS_WITH(into({{"c", feeds.at("a")}, {"d", feeds.at("a")}}), ContainsSubstring("overlap"));
  CHECK_THROWS_WITH(session.run(feeds, {.given_away = {"e"}}), ContainsSubstring("no input 'e'"));
}

TEST_CASE("Any value can be an output", "[runtime]") {
  const Model model = model_of("g (float x) => (y) { t = Neg (x)  y = Unknown (t) }");
  check_equal(run(Session(model, {.outputs = {"t"}}), {floats("3")}), {floats("-3")});
  CHECK_THROWS_WITH(Session(model, {.outputs = {"u"}}), ContainsSubstring("'u' is not"));
}

TEST_CASE("A registry takes the user's operators", "[runtime]") {
  Registry registry = standard_registry();
  registry.add("local:Shift", 1, [](const Node& node) -> Kernel {
    return [by = node.attr<float>("by")](const Tensor& x) { return x + by; };
  });
  const Session session(model_of("g (float x) => (y) { y = local.Shift <by = 2.0> (x) }"), {.registry = &registry});
  check_equal(run(session, {floats("3")}), {floats("5")});
}

TEST_CASE("A run can be cancelled inside an endless loop", "[runtime]") {
  const Model model = model_of(
      R"(g (float x) => (y) { y = Loop ("", "", x) <body = b (int64 i, bool c, float v) => (c, w) { w = Neg (v) }> })");
  for (const PlanKind plan : {PlanKind::kPlain, PlanKind::kFast}) {
    const Session session(model, {.plan = plan});
    std::stop_source source;
    const std::jthread timer([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      source.request_stop();
    });
    CHECK_THROWS_WITH(session.run({{"x", floats("1")}}, {.stop = source.get_token()}), ContainsSubstring("cancelled"));
  }
}

TEST_CASE("Many threads share a session, each with its own shapes", "[runtime]") {
  const Tensor w = at::randn({300, 300});
  const Session session(model_of(R"(g (float[N,300] x) => (y) <int64[1] rest = {-1}> {
    p = MatMul (x, w)  r = Relu (p)  n = Shape <end = 1> (r)  s = Concat <axis = 0> (rest, n)  y = Reshape (r, s) })",
                                 23, {{"w", w}}));
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 8; ++thread) {
      threads.emplace_back([&, thread] {
        for (int64_t i = 0; i < 50; ++i) {
          const Tensor x = at::arange((1 + (i * 7 + thread) % 90) * 300, at::kFloat).sin().view({-1, 300});
          wrong +=
              find_difference(run(session, {x})[0], x.mm(w).relu().view({-1, x.size(0)}), {1e-4, 1e-3}).has_value();
        }
      });
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("A session leaves the number of threads as it found it", "[runtime]") {
  const int before = at::get_num_threads();
  run(Session(model_of("g (float x) => (y) { y = Neg (x) }"), {.threads = before + 1}), {floats("1")});
  CHECK(at::get_num_threads() == before);
}

}  // namespace
}  // namespace rushlight::test
