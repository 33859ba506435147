#include <ATen/CPUGeneratorImpl.h>

#include "tests/support.h"

namespace rushlight::test {
namespace {

constexpr int64_t kDraws = 100'000;

Values draw(const std::string& op, const Values& inputs, size_t outputs = 1) {
  return run(Session(node_model(op, 22, inputs, outputs)), inputs);
}

// Five standard errors of the mean of kDraws values.
void check_mean(const Tensor& values, double mean, double deviation) {
  CHECK(std::abs(values.to(at::kDouble).mean().item<double>() - mean) < 5 * deviation / std::sqrt(kDraws));
}

TEST_CASE("Random operators have their distributions", "[ops]") {
  const Tensor normal = draw("RandomNormal <shape = [100000], mean = 3.0, scale = 2.0, seed = 1.0>", {})[0].tensor();
  check_mean(normal, 3, 2);
  check_mean((normal - 3).square(), 4, 4 * std::sqrt(2));
  const Tensor uniform =
      draw("RandomUniformLike <low = 1.0, high = 3.0, seed = 1.0>", {at::zeros({kDraws}, at::kHalf)})[0].tensor();
  check_mean(uniform, 2, 0.58);
  CHECK(((uniform >= 1) & (uniform < 3)).all().item<bool>());
  check_mean(draw("Bernoulli <seed = 1.0>", {at::full({kDraws}, 0.2)})[0].tensor(), 0.2, 0.4);
  const Tensor classes =
      draw("Multinomial <sample_size = 100000, seed = 1.0>", {floats(R"([[0, "-inf", 1.0986123]])")})[0].tensor();
  check_mean(classes == 2, 0.75, 0.44);
  CHECK_FALSE((classes == 1).any().item<bool>());
}

TEST_CASE("Dropout in training drops its ratio and scales the rest", "[ops]") {
  const Values outputs = draw("Dropout <seed = 1>", {at::full({kDraws}, 3.0), floats("0.25"), of("bool", "true")}, 2);
  check_mean(outputs[1].tensor(), 0.75, 0.44);
  check_equal({outputs[0]}, {outputs[1].tensor() * 4.0});
}

TEST_CASE("A seed repeats a run, and libtorch's generator is left alone", "[ops]") {
  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  const auto twice = [](const std::string& seed) {
    const Session session(model_of(R"(g () => (y) <int64 n = {2}> {
      y = Loop (n, "") <body = b (i, c) => (c, r) { r = RandomUniform <shape = [8])" +
                                   seed + "> () }> }"));
    return std::pair(session.run({})[0].tensor(), session.run({})[0].tensor());
  };
  const auto [first, second] = twice(", seed = 1.0");
  CHECK(first.equal(second));
  CHECK_FALSE(first[0].equal(first[1]));
  CHECK_FALSE(first.equal(twice(", seed = 1.5").first));
  const auto [unseeded, again] = twice("");
  CHECK_FALSE(unseeded.equal(again));
  CHECK(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

}  // namespace
}  // namespace rushlight::test
