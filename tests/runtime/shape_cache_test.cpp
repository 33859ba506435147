#include "rushlight/shape_cache.h"

#include "tests/support.h"

namespace rushlight::test {
namespace {

constexpr size_t kTenthOfTheBudget = kShapeCacheBudget / 10;

ShapeKey key_of(int64_t number) {
  ShapeKey key;
  key.add(number);
  return key;
}

// How many of `shapes` are missing, when they are asked for in turn.
int misses_in_a_cycle(const ShapeCache<int64_t>& cache, int64_t shapes, size_t bytes) {
  int misses = 0;
  for (int64_t shape = 0; shape < shapes; ++shape) {
    const auto make = [&] {
      ++misses;
      return shape;
    };
    CHECK(*cache.get(key_of(shape), make, [&](int64_t) { return bytes; }) == shape);
  }
  return misses;
}

TEST_CASE("Small items stay cached, however many shapes there are", "[runtime]") {
  const ShapeCache<int64_t> cache;
  CHECK(misses_in_a_cycle(cache, 1000, 100) == 1000);
  CHECK(misses_in_a_cycle(cache, 1000, 100) == 0);
}

TEST_CASE("All caches share one budget, and a cycle that is a little too long still hits", "[runtime]") {
  const std::array<ShapeCache<int64_t>, 2> caches;
  int misses = 0;
  for (int round = 0; round < 50; ++round) {
    for (const auto& cache : caches) misses += misses_in_a_cycle(cache, 5, kTenthOfTheBudget);
  }
  // Nine of the ten items fit, so each round misses at least one. Dropping the oldest would miss all 500.
  CHECK((misses >= 50 && misses < 250));
}

TEST_CASE("An item above the budget is given out and not kept", "[runtime]") {
  const ShapeCache<int64_t> cache;
  CHECK(*cache.insert(key_of(1), 7, kShapeCacheBudget + 1) == 7);
  CHECK(cache.find(key_of(1)) == nullptr);
}

TEST_CASE("A loop's programs for many shapes hold no copy of its weights", "[runtime]") {
  const Tensor w = at::eye(64) * 2;
  const Session session(model_of(R"(g (float[N,64] x) => (y) <int64 n = {3}> { y = Loop (n, "", x) <body =
    b (int64 i, bool c, float[N,64] h) => (c, next) { next = MatMul (h, w) }> })",
                                 23, {{"w", w}}));
  for (const int64_t rows : {1, 2, 3}) {
    const Tensor x = at::ones({rows, 64});
    check_equal(run(session, {x}), {x * 8});
    // Once they are packed, nothing but this test sees their first form.
    CHECK(w.storage().use_count() == 1);
    CHECK(w.use_count() == 1);
  }
}

}  // namespace
}  // namespace rushlight::test
