// Which operator a node gets, which attributes it may have, and how its failure is told.
#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

TEST_CASE("Both plans run a user's replacement of a standard operator", "[runtime]") {
  const auto [replaced, body] = GENERATE(table<std::string, std::string>({
      {"Relu", "p = MatMul (x, w)  y = Relu (p)"},
      {"Relu", "a = Neg (x)  b = Relu (a)  y = Tanh (b)"},
      {"Sigmoid", "s = Sigmoid (x)  y = Mul (x, s)"},
      {"Swish", "s = Sigmoid (x)  y = Mul (x, s)"},
      {"Identity", "a = Identity (x)  y = Neg (a)"},
      {"Tanh",
       R"(y = Loop (n, "", x) <body = b (int64 i, bool c, float[4,4] v) => (c, u) { t = Tanh (v)  u = Neg (t) }>)"},
  }));
  CAPTURE(replaced, body);
  Registry registry = standard_registry();
  registry.add(replaced, 24, [](const Tensor& x) { return x + 7; });
  const Model model =
      model_of(text("g (float[4,4] x) => (y) <int64 n = {{2}}> {{ {} }}", body), 24, {{"w", at::randn({4, 4})}});
  const Values inputs{at::randn({4, 4})};
  const Values plain = run(Session(model, {.plan = PlanKind::kPlain, .registry = &registry}), inputs);
  CHECK(find_difference(plain[0], run(Session(model), inputs)[0], {1e-4, 1e-4}).has_value() == (replaced != "Swish"));
  check_equal(run(Session(model, {.registry = &registry}), inputs), plain, {1e-4, 1e-4});
}

TEST_CASE("An attribute that the operator does not have is refused, unless it is harmless", "[runtime]") {
  const Values x{floats("[[-1,1]]")};
  CHECK_THROWS_WITH(Session(node_model("LeakyRelu <slope = 0.5>", 16, x)),
                    ContainsSubstring("no attribute 'slope' at opset 16"));
  CHECK_THROWS_WITH(Session(node_model("Squeeze <axes = [0]>", 13, x)), ContainsSubstring("no attribute 'axes'"));
  CHECK_THROWS_WITH(Session(node_model("com.microsoft.QuickGelu <beta = 0.5>", 1, x)),
                    ContainsSubstring("no attribute 'beta'"));
  CHECK_THROWS_WITH(Session(node_model("Dropout <is_test = 0>", 10, x)), ContainsSubstring("no attribute 'is_test'"));
  check_node("Dropout <is_test = 1, consumed_inputs = [0], __note = 1>", 10, x, x);

  Registry registry = standard_registry();
  registry.add("Relu", 14, [](const Tensor& given) { return given; });
  check_equal(run(Session(node_model("Relu <own = 1>", 14, x), {.registry = &registry}), x), x);
}

TEST_CASE("A failure names its node once, with the inputs that it had", "[runtime]") {
  const Model model = model_of(
      "g (float[A,B] a, float[C,D] b) => (y) { n = Neg (a)  t = Tanh (n)  c = Concat <axis = 0> (t, b)  y = Softmax "
      "(c) }");
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast)});
  CHECK_THROWS_WITH(run(session, {at::ones({1, 2}), at::ones({1, 3})}),
                    Catch::Matchers::StartsWith("the node of 'c' (Concat) on float[1,2], float[1,3]: Sizes"));
}

}  // namespace
}  // namespace rushlight::test
