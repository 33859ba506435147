#include "ops/normalization.h"

#include "ops/families.h"
#include "rushlight/device.h"
#include "rushlight/rewrite.h"

namespace rushlight::ops {
namespace {

Tensor at_least_float(const Tensor& x) { return x.scalar_type() == at::kDouble ? x : x.to(at::kFloat); }

// The mean, and the variance of the population.
std::pair<Tensor, Tensor> moments(const Tensor& x, at::IntArrayRef axes) {
  const Tensor mean = mean_over(x, axes);
  return {mean, (x - mean).square().mean(axes, true)};
}

Tensor per_channel(const Tensor& parameter, const Tensor& x) {
  require(x.dim() >= 2 && parameter.numel() == x.size(1), "a parameter has {} elements, not one for each channel",
          parameter.numel());
  return along_axis(parameter.to(x.scalar_type()), 1, x.dim());
}

Kernel layer_normalization(const Node& node) {
  return [axis = node.attr<int64_t>("axis", -1), epsilon = node.attr("epsilon", 1e-5F),
          stash = dtype_attr(node, "stash_type").value_or(at::kFloat)](const Tensor& x, const Tensor& scale,
                                                                       const OptionalTensor& bias, Context& context) {
    const Normalized result = layer_normalize(x, axis, epsilon, true, scale, bias);
    const at::ScalarType statistics = context.precision == Precision::kFloat64 ? at::kDouble : stash;
    return std::tuple(result.y, result.mean.to(statistics), result.inverse_deviation.to(statistics));
  };
}

Kernel rms_normalization(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), epsilon = node.attr<float>("epsilon")](
             const Tensor& x, const Tensor& scale) { return layer_normalize(x, axis, epsilon, false, scale).y; };
}

Kernel batch_normalization(const Node& node) {
  // Before opset 14, asking for the statistics is what selects training.
  const bool training = node.opset >= 14 ? node.flag("training_mode") : node.has_output(1) && !node.flag("is_test");
  return [training, epsilon = node.attr<float>("epsilon"), momentum = node.attr<float>("momentum"),
          spatial = node.attr<int64_t>("spatial", 1) != 0](const Tensor& input, const Tensor& scale, const Tensor& bias,
                                                           const Tensor& given_mean, const Tensor& given_variance) {
    require(input.dim() > 0, "the input must have rank 1 or more");
    const Tensor x = at_least_float(input.dim() == 1 ? input.unsqueeze(1) : input);
    const bool by_channel = spatial || scale.dim() == 1;
    const auto spread = [&](const Tensor& parameter) {
      return by_channel ? per_channel(parameter, x) : parameter.to(x.scalar_type());
    };
    Ints axes = by_channel ? axis_range(1, x.dim()) : Ints{0};
    axes[0] = 0;
    const auto [mean, variance] = training ? moments(x, axes) : std::pair(spread(given_mean), spread(given_variance));
    const Tensor y = at::addcmul(spread(bias), x - mean, spread(scale) / (variance + epsilon).sqrt());
    const auto like = [](const Tensor& statistic, const Tensor& given) {
      return statistic.reshape(given.sizes()).to(given.scalar_type());
    };
    if (!training) return std::tuple(like(y, input), given_mean, given_variance, given_mean, given_variance);
    const auto running = [&](const Tensor& given, const Tensor& current) {
      return like(spread(given) * momentum + current * (1 - momentum), given);
    };
    return std::tuple(like(y, input), running(given_mean, mean), running(given_variance, variance),
                      like(mean, given_mean), like(variance, given_variance));
  };
}

Tensor normalize_groups(const Tensor& x, int64_t groups, double epsilon) {
  require(groups > 0 && x.size(1) % groups == 0, "{} channels do not divide into {} groups", x.size(1), groups);
  return layer_normalize(x.unflatten(1, {groups, x.size(1) / groups}), 2, epsilon, true).y.reshape(x.sizes());
}

Kernel instance_normalization(const Node& node) {
  return [epsilon = node.attr<float>("epsilon")](const Tensor& x, const Tensor& scale, const Tensor& bias) {
    const Tensor factor = per_channel(scale, x);
    return x.numel() == 0 ? x : at::addcmul(per_channel(bias, x), normalize_groups(x, x.size(1), epsilon), factor);
  };
}

// Opset 18 has a scale and a bias for each group, opset 21 for each channel.
Kernel group_normalization(const Node& node) {
  return [groups = node.attr<int64_t>("num_groups"), epsilon = node.attr<float>("epsilon"), by_group = node.opset < 21](
             const Tensor& x, const Tensor& scale, const Tensor& bias) {
    require(x.dim() >= 2, "the input must have rank 2 or more");
    const Tensor y = normalize_groups(x, groups, epsilon);
    const auto spread = [&](const Tensor& parameter) {
      return per_channel(
          by_group && parameter.numel() == groups ? parameter.repeat_interleave(x.size(1) / groups) : parameter, x);
    };
    return at::addcmul(spread(bias), y, spread(scale));
  };
}

Kernel lp_normalization(const Node& node) {
  const auto p = node.attr<int64_t>("p");
  require(p == 1 || p == 2, "p must be 1 or 2");
  return [p, axis = node.attr<int64_t>("axis")](const Tensor& x) {
    const Tensor norm = at::linalg_vector_norm(x, p, normalize_axis(axis, x.dim()), true);
    return x / norm.masked_fill(norm == 0, 1);
  };
}

Kernel local_response_normalization(const Node& node) {
  const auto size = node.attr<int64_t>("size");
  require(size > 0 && size < INT32_MAX, "size {} is out of range", size);
  return [size, alpha = node.attr<float>("alpha"), beta = node.attr<float>("beta"),
          bias = node.attr<float>("bias")](const Tensor& x) {
    require(x.dim() >= 2, "the input must have rank 2 or more");
    const Tensor squares = x.square();
    const int64_t channels = x.size(1);
    Tensor sums = at::zeros_like(x);
    for (int64_t offset = -std::min((size - 1) / 2, channels); offset <= std::min(size / 2, channels); ++offset) {
      const int64_t length = channels - std::abs(offset);
      sums.narrow(1, std::max<int64_t>(-offset, 0), length)
          .add_(squares.narrow(1, std::max<int64_t>(offset, 0), length));
    }
    return x * (sums * (alpha / static_cast<double>(size)) + bias).log().mul(-beta).exp();
  };
}

Kernel mean_variance_normalization(const Node& node) {
  constexpr float kEpsilon = 1e-9F;  // It is fixed before opset 29.
  // The experimental form before opset 9 has two flags instead of axes.
  const Ints fallback = node.flag("across_channels") ? Ints{0, 1, 2, 3} : Ints{0, 2, 3};
  return [axes = node.attr<Ints>("axes", fallback), epsilon = node.attr("epsilon", kEpsilon),
          divides = node.attr<int64_t>("normalize_variance", 1) != 0](const Tensor& x) {
    const auto [mean, variance] = moments(x, axes.empty() ? axis_range(0, x.dim()) : normalize_axes(axes, x.dim()));
    return divides ? (x - mean) / (variance.sqrt() + epsilon) : x - mean;
  };
}

// Retired.
Kernel image_scaler(const Node& node) {
  return [scale = node.attr("scale", 1.0F), bias = double_tensor(node.attr<Floats>("bias", {}))](const Tensor& x) {
    return bias.numel() == 0 ? x * scale : x * scale + per_channel(upload(bias, x.device()), x);
  };
}

}  // namespace

Normalized layer_normalize(const Tensor& x, int64_t axis, double epsilon, bool centred, const OptionalTensor& scale,
                           const OptionalTensor& bias) {
  const Tensor wide = at_least_float(x);
  const int64_t first = normalize_axis(axis, x.dim());
  Normalized result;
  if (centred && x.numel() > 0) {
    std::tie(result.y, result.mean, result.inverse_deviation) =
        at::native_layer_norm(wide, x.sizes().slice(static_cast<size_t>(first)), {}, {}, epsilon);
  } else {
    result.inverse_deviation = (wide.square().mean(axis_range(first, x.dim()), true) + epsilon).rsqrt();
    result.y = wide * result.inverse_deviation;
    if (centred) result.mean = wide.mean(axis_range(first, x.dim()), true);
  }
  if (scale) result.y = result.y * scale->expand_as(x);
  if (bias) result.y = result.y + bias->expand_as(x);
  result.y = result.y.to(scale ? scale->scalar_type() : x.scalar_type());
  return result;
}

void add_normalization_ops(Registry& ops) {
  constexpr Carry kHalf = Carry::kHalfAsFloat;
  ops.add("BatchNormalization", 1, batch_normalization);
  ops.add("GroupNormalization", 18, group_normalization).carry(kHalf);
  ops.add("ImageScaler", 1, image_scaler).carry(kHalf).depends_on(Dependence::kInputs);
  ops.add("InstanceNormalization", 1, instance_normalization).carry(kHalf);
  // Standard from opset 17, but ONNX Runtime's optimizer writes it into older files too.
  ops.add("LayerNormalization", 1, layer_normalization).output_type = [](const Node& node, size_t output,
                                                                         const GraphView& graph) {
    if (output > 0) return element_type_from_number(node.attr<int64_t>("stash_type", 1));
    return node.has_input(1) ? graph.element_type(node.inputs[1]) : ElementType::kUndefined;
  };
  ops.add("LpNormalization", 1, lp_normalization).carry(kHalf);
  ops.add("LRN", 1, local_response_normalization).carry(kHalf);
  ops.add("MeanVarianceNormalization", 1, mean_variance_normalization).carry(kHalf);
  ops.add("RMSNormalization", 23, rms_normalization);
}

}  // namespace rushlight::ops
