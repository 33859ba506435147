// Shape arithmetic under the fast plan.
#include <catch2/generators/catch_generators.hpp>
#include <random>

#include "tests/support.h"

namespace rushlight::test {
namespace {

const std::string kNumbers =
    "<int64 first = {0}, int64 second = {1}, int64 last = {-1}, int64 three = {3}, int64[1] front = {0}, "
    "int64[1] any = {-1}, int64[1] two = {2}>";

Model with_numbers(const std::string& inputs, const std::string& body) {
  return model_of(text("g ({}) => (y) {} {{ {} }}", inputs, kNumbers, body));
}

TEST_CASE("Sizes that every run has are constants, and no others", "[fast]") {
  const std::string body = "t = Transpose (x)  s = Shape (t)  ";
  const Values inputs{at::ones({5, 6})};
  for (const char* choice : {"y = Gather (s, first)", "y = Slice (s, front, any)", "y = Shape <end = -1> (t)"}) {
    CHECK(fast_operators(with_numbers("float[N,6] x", body + choice)).empty());
    check_equal({run(Session(with_numbers("float[N,6] x", body + choice)), inputs)[0].tensor().flatten()},
                {ints("[6]")});
  }
  check_model(with_numbers("float[N,6] x", body + "y = Gather (s, last)"), inputs, {ints("5")});
  CHECK_THROWS_WITH(run(Session(with_numbers("float[N,6] x", body + "y = Gather (s, three)")), inputs),
                    ContainsSubstring("out of range"));
  const Model rest =
      with_numbers("float[5,6] x", "l = Concat <axis = 0> (two, any)  r = Reshape (x, l)  y = Shape (r)");
  CHECK(fast_operators(rest).empty());
  check_model(rest, inputs, {ints("[2,15]")});
}

TEST_CASE("The shape that PyTorch exports for an Expand is one node", "[fast]") {
  const auto expanding = [](const std::string& first_part) {
    return with_numbers("float[N,1,M] x", text(R"(s = Shape (x)  n = Gather (s, first)  m = Gather (s, last)
      k = Mul (m, three)  nu = Unsqueeze (n, front)  ku = Unsqueeze (k, front)  mu = Unsqueeze (m, front)
      c = Concat <axis = 0> ({}, ku, mu)  l = Reshape (c, any)  r = Shape (l)
      ones = ConstantOfShape <value = int64[1] {{1}}> (r)  free = Mul (ones, last)  e = Equal (l, free)
      w = Where (e, ones, l)  y = Expand (x, w))",
                                               first_part));
  };
  const Tensor x = at::randn({4, 1, 2});
  for (const char* first_part : {"nu", "any"}) check_model(expanding(first_part), {x}, {x.expand({4, 6, 2})});
  const Model model = with_numbers("float[N,1,M] x", R"(s = Shape (x)  n = Gather (s, first)  nu = Unsqueeze (n, front)
    c = Concat <axis = 0> (nu, two, two)  l = Reshape (c, any)  r = Shape (l)
    ones = ConstantOfShape <value = int64[1] {1}> (r)  free = Mul (ones, last)  e = Equal (l, free)
    w = Where (e, ones, l)  y = Expand (x, w))");
  CHECK(fast_operators(model) == Names{"Shape", "fused Sizes", "Expand"});
  check_model(model, {x}, {x.expand({4, 2, 2})});
}

TEST_CASE("Random lists of sizes are those of the plain plan", "[fast]") {
  int joined = 0;
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto any_of = [&](const Names& names) { return names[random() % names.size()]; };
    std::string body = "sa = Shape (a)  sb = Shape <start = 1> (b)  n = Gather (sa, first)  ";
    Names lists{"sa", "sb", "any", "two"};
    Names numbers{"n", "three", "last"};
    for (int i = 0; i < 8; ++i) {
      const std::string name = text("v{}", i);
      const std::string arithmetic = any_of({"Mul", "Add", "Sub"});
      const std::array nodes{text("Gather ({}, {})", any_of(lists), any_of({"first", "last"})),
                             text("{} ({}, {})", arithmetic, any_of(numbers), any_of(numbers)),
                             text("Unsqueeze ({}, front)", any_of(numbers)),
                             text("{} ({}, {})", arithmetic, any_of({"three", "two", "n"}), any_of(lists)),
                             text("Concat <axis = 0> ({}, {})", any_of(lists), any_of(lists))};
      const size_t kind = random() % nodes.size();
      body += text("{} = {}  ", name, nodes[kind]);
      (kind < 2 ? numbers : lists).push_back(name);
    }
    body += text("y = Concat <axis = -1> ({}, {})", lists.back(), any_of(lists));
    CAPTURE(body);
    const Model model = with_numbers("float[N,7] a, float[2,M,K] b", body);
    check_plans_agree(model, {at::ones({seed % 4, 7}), at::ones({2, 5, 11})}, 0);
    joined += std::ranges::contains(fast_operators(model), "fused Sizes") ? 1 : 0;
  }
  CHECK(joined > 50);
}

}  // namespace
}  // namespace rushlight::test
