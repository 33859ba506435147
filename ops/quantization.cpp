#include "ops/quantization.h"

#include <algorithm>
#include <cmath>

#include "ops/conv.h"
#include "ops/families.h"
#include "ops/linear_algebra.h"

namespace rushlight::ops {
namespace {

Tensor by_row(const Tensor& parameter) {
  if (parameter.numel() == 1) return parameter.reshape({});
  return parameter.dim() == 1 ? parameter.unsqueeze(1) : parameter;
}

Tensor by_column(const Tensor& parameter) { return parameter.numel() == 1 ? parameter.reshape({}) : parameter; }

Tensor wrapped_to_int32(const Tensor& sums) { return sums.to(at::kLong).to(at::kInt); }

Kernel quantize_linear(const Node& node) {
  return [axis = node.attr<int64_t>("axis", 1), block = node.attr<int64_t>("block_size", 0),
          declared = dtype_attr(node, "output_dtype"), precision = dtype_attr(node, "precision"),
          saturate = node.attr<int64_t>("saturate", 1) != 0](const Tensor& x, const Tensor& scale,
                                                             const OptionalTensor& zero_point) {
    require(!declared || !zero_point || zero_point->scalar_type() == *declared,
            "output_dtype differs from the zero point's type");
    at::ScalarType division = precision.value_or(scale.scalar_type());
    if (!is_real(division)) division = is_integer(division) ? at::kDouble : at::kFloat;
    const Tensor scaled = convert(x, division) / spread_parameter(convert(scale, division), x, axis, block);
    const Tensor offset = zero_point ? spread_parameter(convert(*zero_point, at::kFloat), x, axis, block) : Tensor{};
    return quantize(scaled, offset, zero_point ? zero_point->scalar_type() : declared.value_or(at::kByte), saturate);
  };
}

Kernel dequantize_linear(const Node& node) {
  return [axis = node.attr<int64_t>("axis", 1), block = node.attr<int64_t>("block_size", 0),
          declared = dtype_attr(node, "output_dtype")](const Tensor& x, const Tensor& scale,
                                                       const OptionalTensor& zero_point) {
    const at::ScalarType working = scale.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    const auto spread = [&](const Tensor& parameter) {
      return spread_parameter(convert(parameter, working), x, axis, block);
    };
    const Tensor y = centre(x, zero_point ? spread(*zero_point) : Tensor{}, working) * spread(scale);
    return convert(y, declared.value_or(is_real(scale.scalar_type()) ? scale.scalar_type() : at::kFloat));
  };
}

Tensor matmul_integer(const Tensor& a, const Tensor& b, const OptionalTensor& a_zero, const OptionalTensor& b_zero) {
  return wrapped_to_int32(centred_product(a, b, a_zero, b_zero));
}

Tensor qlinear_matmul(const Tensor& a, const Tensor& a_scale, const Tensor& a_zero, const Tensor& b,
                      const Tensor& b_scale, const Tensor& b_zero, const Tensor& y_scale, const Tensor& y_zero) {
  const Tensor factor =
      by_row(a_scale).to(at::kDouble) * by_column(b_scale).to(at::kDouble) / by_row(y_scale).to(at::kDouble);
  return quantize(centred_product(a, b, a_zero, b_zero) * factor, by_row(y_zero), y_zero.scalar_type());
}

// Centring before the convolution makes its padding stand for a real zero. The sums are rounded because cuDNN may
// compute them by a transform, which leaves them a little beside the whole numbers.
Tensor centred_convolution(const Convolution& convolution, const Tensor& x, const Tensor& w,
                           const OptionalTensor& x_zero, const OptionalTensor& w_zero, const OptionalTensor& bias) {
  return convolution(centre(x, x_zero ? spread_parameter(*x_zero, x, 1) : Tensor{}, at::kDouble),
                     centre(w, w_zero ? spread_parameter(*w_zero, w, 0) : Tensor{}, at::kDouble),
                     bias ? OptionalTensor(bias->to(at::kDouble)) : std::nullopt)
      .round_();
}

Kernel conv_integer(const Node& node) {
  return [convolution = Convolution(node)](const Tensor& x, const Tensor& w, const OptionalTensor& x_zero,
                                           const OptionalTensor& w_zero) {
    return wrapped_to_int32(centred_convolution(convolution, x, w, x_zero, w_zero, {}));
  };
}

Kernel qlinear_conv(const Node& node) {
  return [convolution = Convolution(node)](const Tensor& x, double x_scale, const Tensor& x_zero, const Tensor& w,
                                           const Tensor& w_scale, const Tensor& w_zero, double y_scale,
                                           const Tensor& y_zero, const OptionalTensor& bias) {
    const Tensor sums = centred_convolution(convolution, x, w, x_zero, w_zero, bias);
    const Tensor factor = spread_parameter(w_scale.to(at::kDouble), sums, 1) * x_scale / y_scale;
    return quantize(sums * factor, spread_parameter(y_zero, sums, 1), y_zero.scalar_type());
  };
}

// `dynamic_parameters` of a float tensor's extremes, as tensors beside it.
std::pair<Tensor, Tensor> dynamic_parameters_of(const Tensor& x) {
  if (x.is_cpu() || x.numel() == 0) {
    const auto [scale, zero_point] =
        x.numel() == 0 ? dynamic_parameters(0, 0) : dynamic_parameters(x.min().item<float>(), x.max().item<float>());
    return {at::scalar_tensor(scale, x.options()), at::scalar_tensor(zero_point, x.options().dtype(at::kByte))};
  }
  const Tensor low = x.min().clamp_max(0);
  const Tensor high = x.max().clamp_min(0);
  // The divisor is a tensor because CUDA would multiply by the reciprocal of a number, which rounds differently.
  const Tensor scale = ((high - low) / at::full_like(low, UINT8_MAX)).masked_fill(high == low, 1);
  return {scale, (-low / scale).clamp(0, UINT8_MAX).round().nan_to_num(0).to(at::kByte)};
}

}  // namespace

Tensor spread_parameter(const Tensor& parameter, const Tensor& x, int64_t axis, int64_t block_size) {
  if (parameter.numel() == 1) return parameter.reshape({});
  const int64_t size = x.size(normalize_axis(axis, x.dim()));
  if (block_size <= 0) {
    require(parameter.dim() == 1 && parameter.numel() == size, "a scale or zero point needs 1 or {} elements", size);
    return along_axis(parameter, axis, x.dim());
  }
  require(parameter.dim() == x.dim() && parameter.size(axis) == ceil_div(size, block_size),
          "a scale or zero point needs the input's rank, and {} blocks on axis {}", ceil_div(size, block_size), axis);
  return parameter.index_select(axis, at::arange(size, x.options().dtype(at::kLong)).floor_divide(block_size))
      .expand_as(x);
}

Tensor quantize(const Tensor& scaled, const Tensor& zero_point, at::ScalarType to, bool saturate) {
  const bool is_wide = scaled.scalar_type() == at::kDouble || bit_width(to) > 16;
  Tensor y = scaled.to(is_wide ? at::kDouble : at::kFloat);
  if (is_integer(to)) y = y.round();
  if (zero_point.defined()) {
    const Tensor offset = convert(zero_point, y.scalar_type());
    y = is_integer(to) ? y + offset : at::where(offset == 0, y, y + offset);  // Adding 0 would lose the sign of -0.
  }
  if (!is_integer(to)) return convert(y, to, {.saturate = saturate});
  const double range = std::ldexp(1.0, bit_width(to));
  const double lowest = is_unsigned(to) ? 0 : -range / 2;
  return convert(y.nan_to_num(lowest).clamp(lowest, lowest + range - 1), to);
}

Tensor centre(const Tensor& x, const Tensor& zero_point, at::ScalarType dtype) {
  return zero_point.defined() ? convert(x, dtype) - convert(zero_point, dtype) : convert(x, dtype);
}

std::pair<float, uint8_t> dynamic_parameters(float low, float high) {
  low = std::min(low, 0.0F);
  high = std::max(high, 0.0F);
  const float scale = high == low ? 1 : (high - low) / UINT8_MAX;
  const float zero_point = std::nearbyint(std::clamp<float>(-low / scale, 0, UINT8_MAX));
  return {scale, std::isnan(zero_point) ? 0 : static_cast<uint8_t>(zero_point)};
}

std::tuple<Tensor, Tensor, Tensor> dynamic_quantize(const Tensor& x) {
  const Tensor real = x.to(at::kFloat);
  const auto [scale, zero_point] = dynamic_parameters_of(real);
  return {quantize(real / scale.expand_as(real), zero_point, at::kByte), scale, zero_point};
}

// Sums of products of 8-bit integers are exact in double, up to 2^37 terms.
Tensor centred_product(const Tensor& a, const Tensor& b, const OptionalTensor& a_zero, const OptionalTensor& b_zero) {
  return ops::matmul(centre(a, a_zero ? by_row(*a_zero) : Tensor{}, at::kDouble),
                     centre(b, b_zero ? by_column(*b_zero) : Tensor{}, at::kDouble));
}

void add_quantization_ops(Registry& ops) {
  ops.add("ConvInteger", 10, conv_integer);
  ops.add("DequantizeLinear", 10, dequantize_linear);
  ops.add("DynamicQuantizeLinear", 11, dynamic_quantize);
  ops.add("MatMulInteger", 10, matmul_integer);
  ops.add("QLinearConv", 10, qlinear_conv);
  ops.add("QLinearMatMul", 10, qlinear_matmul);
  ops.add("QuantizeLinear", 10, quantize_linear);
}

}  // namespace rushlight::ops
