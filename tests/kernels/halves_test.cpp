#include "kernels/common.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

TEST_CASE("Each float16 widens exactly, and floats round to it as in libtorch", "[kernels]") {
  const Tensor halves = at::arange(INT16_MIN, INT16_MAX + 1, at::kInt).to(at::kShort).view(at::kHalf);
  const Tensor exact = halves.to(at::kFloat);
  check_equal({kernels::other_width(halves)}, {exact}, {0, 0});
  const Tensor ties = (exact + exact.roll(1)) / 2;
  const Tensor numbers = at::cat(
      {exact, ties, ties * (1 + 0x1p-20), ties * (1 - 0x1p-20), floats("[65519, 65520, 1e30, -1e30, 1e-30]").tensor()});
  check_equal({kernels::other_width(numbers)}, {numbers.to(at::kHalf)}, {0, 0});
}

}  // namespace
}  // namespace rushlight::test
