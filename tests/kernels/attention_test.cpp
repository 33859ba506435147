#include "kernels/attention/attention.h"

#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

TEST_CASE("A few queries over many keys give what one softmax over all keys gives", "[kernels]") {
  at::manual_seed(1);
  const int64_t queries = GENERATE(1, 3);
  const int64_t key_count = GENERATE(5, 193, 1000);
  const int64_t key_heads = GENERATE(1, 4);
  const bool nan_to_zero = GENERATE(false, true);
  CAPTURE(queries, key_count, key_heads, nan_to_zero);
  const Tensor query = at::randn({4, 4, queries, 24});
  const Tensor keys = at::randn({4, key_heads, key_count, 24}).mT();
  const Tensor values = at::randn({4, key_heads, key_count, 20});
  // The four items see the last two keys, no key, a NaN, and scores that would overflow.
  const Tensor bias = at::zeros({4, 1, 1, key_count});
  bias[0].slice(-1, 0, -2).fill_(-HUGE_VAL);
  bias[1].fill_(-HUGE_VAL);
  bias[2].select(-1, key_count / 2).fill_(NAN);
  bias[3].copy_(at::linspace(0, 100, key_count));
  const Tensor weights = (query.to(at::kDouble).matmul(keys.to(at::kDouble)) * 0.25 + bias).softmax(-1);
  const Tensor expected = (nan_to_zero ? weights.nan_to_num() : weights).matmul(values.to(at::kDouble));
  check_equal({kernels::fused_attention(query, keys, values, {0.25, bias, nan_to_zero})}, {expected.to(at::kFloat)},
              {1e-4, 1e-5});
}

}  // namespace
}  // namespace rushlight::test
