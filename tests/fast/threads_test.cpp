// However many threads divide a kernel's work, its results are those of the plain plan.
#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

void check_with_many_threads(const Model& model, const Values& inputs) {
  const Tensor expected = run(Session(model, {.plan = PlanKind::kPlain}), inputs)[0].tensor();
  for (const int threads : {1, 3, 16}) {
    CAPTURE(threads);
    check_equal(run(Session(model, {.threads = threads}), inputs), {expected},
                {1e-4, 1e-4 * expected.abs().max().item<double>()});
  }
}

TEST_CASE("A convolutional network agrees on many threads", "[fast][threads]") {
  at::manual_seed(1);
  const Model model = model_of(
      R"(g (float[N,24,H,W] x) => (y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, three)  b = Conv (a, one)  c = Conv <group = 24, pads = [1, 1, 1, 1]> (b, each)
    d = Conv (c, one)  e = Concat <axis = 1> (a, d)  f = MaxPool <kernel_shape = [2, 2]> (e)
    mean = GlobalAveragePool (f)  y = Sub (f, mean) })",
      23,
      {{"three", at::randn({24, 24, 3, 3})}, {"one", at::randn({24, 24, 1, 1})}, {"each", at::randn({24, 1, 3, 3})}});
  const Ints shape = GENERATE(Ints{1, 24, 90, 75}, Ints{2, 24, 14, 14}, Ints{5, 24, 31, 40});
  check_with_many_threads(model, {at::randn(shape)});
}

TEST_CASE("Products and attention agree on many threads", "[fast][threads]") {
  at::manual_seed(2);
  const Model model = model_of(R"(g (float[N,3,T,200] x, float[N,3,S,64] cache) => (y) {
    q = MatMul (x, w)  a = Attention (q, cache, cache)  t = Transpose <perm = [0, 1, 3, 2]> (cache)  y = MatMul (a, t) })",
                               23, {{"w", at::randn({200, 64}) / 14}});
  const auto [batch, queries, keys] = GENERATE(table<int64_t, int64_t, int64_t>({{1, 1, 3000}, {2, 130, 131}}));
  check_with_many_threads(model, {at::randn({batch, 3, queries, 200}), at::randn({batch, 3, keys, 64})});
}

TEST_CASE("Recurrent cells agree on many threads", "[fast][threads]") {
  at::manual_seed(3);
  const Model model =
      model_of(R"(g (float[T,N,40] x) => (y) { y = LSTM <hidden_size = 128, direction = "bidirectional"> (x, w, r) })",
               23, {{"w", at::randn({2, 512, 40}) / 6}, {"r", at::randn({2, 512, 128}) / 11}});
  check_with_many_threads(model, {at::randn({5, GENERATE(1, 37), 40})});
}

}  // namespace
}  // namespace rushlight::test
