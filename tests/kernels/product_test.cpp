// Each storage and each output of the product, against libtorch in float64.
#include <catch2/generators/catch_generators.hpp>

#include "kernels/product/quantized.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace kernels;

struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

Sizes any_sizes() {
  const auto [rows, depth, columns] = GENERATE(table<int64_t, int64_t, int64_t>(
      {{1, 1, 1}, {1, 600, 333}, {3, 70, 16}, {7, 33, 65}, {13, 515, 129}, {150, 64, 200}}));
  UNSCOPED_INFO(rows << " x " << depth << " x " << columns);
  return {rows, depth, columns};
}

// The worst error of `x * weights + bias`, as a part of each output's own terms.
double error_of(const Weights& weights, const Tensor& x, const Tensor& exact_weights) {
  const Tensor bias = at::randn({weights.columns()});
  const Tensor y = at::empty({x.size(0), weights.columns()});
  weights.multiply(x, {y.data_ptr(), weights.columns(), {.bias = kernels::floats(bias)}});
  const Tensor terms = x.abs().to(at::kDouble).mm(exact_weights.abs()) + bias.abs();
  return ((y - x.to(at::kDouble).mm(exact_weights) - bias).abs() / terms).max().item<double>();
}

TEST_CASE("Weights of 16 bits give the product of the numbers that they hold", "[kernels]") {
  at::manual_seed(1);
  const auto [rows, depth, columns] = any_sizes();
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const Tensor& matrix : {at::randn({depth, columns}).to(type), at::randn({columns, depth}).to(type).t()})
      CHECK(error_of(Weights(matrix), at::randn({rows, depth}), matrix.to(at::kDouble)) < 1e-6);
  }
}

TEST_CASE("Codes of any width, block and zero point give the product of what they stand for", "[kernels]") {
  at::manual_seed(2);
  const auto [rows, depth, columns] = any_sizes();
  const int64_t bits = GENERATE(2, 4, 8);
  const int64_t block_size = GENERATE(16, 32, 512);
  const auto [is_signed, has_zero_points] = GENERATE(table<bool, bool>({{false, true}, {true, false}, {true, true}}));
  CAPTURE(bits, block_size, is_signed, has_zero_points);
  const int64_t least = is_signed ? -(1 << (bits - 1)) : 0;
  const auto draw = [&](int64_t count) {
    return at::randint(least, least + (1 << bits), {count, columns}, is_signed ? at::kChar : at::kByte);
  };
  const int64_t blocks = ceil_div(depth, block_size);
  const auto spread = [&](const Tensor& x) {
    return x.to(at::kDouble).repeat_interleave(block_size, 0).slice(0, 0, depth);
  };
  Codes codes{.depth = depth,
              .bits = bits,
              .block_size = block_size,
              .is_signed = is_signed,
              .codes = draw(depth),
              .scales = at::randn({blocks, columns}).to(has_zero_points ? at::kHalf : at::kFloat),
              .zero_points = has_zero_points ? draw(blocks) : Tensor{}};
  const Tensor exact = (has_zero_points ? codes.codes - spread(codes.zero_points) : codes.codes) * spread(codes.scales);
  const Tensor x = at::randn({rows, depth});
  CHECK(error_of(Weights(codes), x, exact) < 1e-6);
  // Rounding to int16 costs at most 2^-16 of a block's largest element, which is a few times its usual one.
  codes.allows_rounding = true;
  CHECK(error_of(Weights(codes), x, exact) < 1e-4);
}

TEST_CASE("Sums of bytes are exact, also where pairs of them exceed 16 bits", "[kernels]") {
  at::manual_seed(3);
  const auto [rows, depth, columns] = any_sizes();
  const at::ScalarType type = GENERATE(at::kChar, at::kByte);
  const bool is_extreme = GENERATE(false, true);
  const simd::Quantization input{0.25, GENERATE(0, 77, 255)};
  const auto draw = [&](at::IntArrayRef shape, at::ScalarType own) {
    const Tensor levels = is_extreme ? at::randint(2, shape) * UINT8_MAX : at::randint(256, shape);
    return (own == at::kChar ? levels + INT8_MIN : levels).to(own);
  };
  // Real activations lie near their zero point, but for a few.
  const Tensor near = (at::randn({rows, depth}) * 28 + input.zero_point).clamp(0, UINT8_MAX).to(at::kByte);
  const Tensor x = at::where(at::rand({rows, depth}) < GENERATE(0.004, 1.0), draw({rows, depth}, at::kByte), near);
  const Tensor matrix = draw({depth, columns}, type);
  const Tensor zero_points = draw({columns}, type) * GENERATE(0, 1);
  const Tensor scales = at::rand({columns}) + 0.5;
  const QuantizedWeights weights(matrix, scales, zero_points);
  const Tensor sums = (x.to(at::kDouble) - input.zero_point).mm(matrix.to(at::kDouble) - zero_points);
  const auto product = [&](simd::Output output, at::ScalarType dtype, simd::Quantization to = {}) {
    const simd::IntegerScaling scaling =
        weights.completed({input.zero_point, input.scale / to.scale, simd::Levels::of(to)});
    Tensor y = at::empty({rows, columns}, dtype);
    weights.weights().multiply(x, {.data = y.data_ptr(), .stride = columns, .type = output, .scaling = &scaling});
    return y;
  };
  CHECK(product(simd::Output::kIntegers, at::kInt).equal(sums.to(at::kInt)));
  const Tensor reals = sums * scales * input.scale;
  CHECK(product(simd::Output::kFloats, at::kFloat).allclose(reals.to(at::kFloat), 1e-6, 0));
  const simd::Quantization output{reals.abs().max().item<float>() / 200 + 1, 100};
  const Tensor levels = (reals / output.scale + output.zero_point).clamp(0, UINT8_MAX);
  CHECK((product(simd::Output::kBytes, at::kByte, output) - levels).abs().max().item<double>() < 0.5001);
}

}  // namespace
}  // namespace rushlight::test
