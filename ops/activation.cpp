#include "ops/activation.h"

#include <algorithm>
#include <cctype>
#include <numbers>

#include "ops/families.h"

namespace rushlight::ops {
namespace {

Tensor softplus(const Tensor& x) { return at::logaddexp(x, at::zeros({}, x.options())); }
Tensor softsign(const Tensor& x) { return x / (x.abs() + 1); }
Tensor hard_sigmoid(const Tensor& x, double alpha, double beta) { return at::clamp(x * alpha + beta, 0, 1); }

// The operators that are also activations of the recurrent ones.
Kernel shared_activation(const Node& node) {
  const auto reader = [&](const char* key) {
    return [&node, key](float fallback) { return node.attr(key, fallback); };
  };
  return named_activation(node.op_type, reader("alpha"), reader("beta"));
}

Kernel selu(const Node& node) {
  return [alpha = node.attr<float>("alpha"), gamma = node.attr<float>("gamma")](const Tensor& x) {
    return at::elu(x, alpha, gamma);
  };
}

Kernel celu(const Node& node) {
  return [alpha = node.attr<float>("alpha")](const Tensor& x) { return at::celu(x, alpha); };
}

Activation swish(const Node& node) {
  return [alpha = node.attr<float>("alpha")](const Tensor& x) { return x * at::sigmoid(x * alpha); };
}

Activation gelu_20(const Node& node) {
  return [approximate = node.choice("approximate", {"none", "tanh"}) == 1](const Tensor& x) {
    return gelu(x, approximate);
  };
}

// The activation of a gate, times a second input.
auto gated_by(Activation (*activation_of)(const Node&)) {
  return [activation_of](const Node& node) -> Kernel {
    return [activation = activation_of(node)](const Tensor& gate, const Tensor& linear) {
      require(gate.sizes() == linear.sizes(), "A and B must have one shape");
      return activation(gate) * linear;
    };
  };
}

Kernel shrink(const Node& node) {
  return [bias = node.attr<float>("bias"), limit = node.attr<float>("lambd")](const Tensor& x) {
    return at::where(x < -limit, x + bias, at::where(x > limit, x - bias, 0));
  };
}

Tensor prelu_7(const Tensor& x, const Tensor& slope) {
  return is_unsigned(x.scalar_type()) ? x : at::where(x < 0, x * slope, x);
}

// Before opset 7, a vector of slopes has one for each channel.
Tensor prelu_1(const Tensor& x, const Tensor& slope) {
  const bool per_channel = slope.dim() == 1 && x.dim() > 1 && slope.size(0) == x.size(1);
  return prelu_7(x, per_channel ? along_axis(slope, 1, x.dim()) : slope);
}

Tensor softmax(const Tensor& x, int64_t axis) { return at::softmax(x, axis); }

// The largest element adds exactly 1 to the sum of exponentials. That 1 is kept out of the sum, where it would round
// away the small terms, which are all of a confident prediction's loss.
Tensor log_softmax(const Tensor& x, int64_t axis) {
  if (x.numel() == 0) return x;
  Tensor shifted = x - x.detach().amax(axis, true);
  Tensor powers = shifted.exp();
  const Tensor total = powers.sum(axis, true);
  // Taking fractions removes each 1. Below a total of 2 there is only one.
  const Tensor others = (powers.requires_grad() ? powers.frac() : powers.frac_()).sum(axis, true);
  return shifted.sub_(at::where(total < 2, others, total - 1).log1p());
}

Tensor hardmax(const Tensor& x, int64_t axis) {
  return x.numel() == 0 ? x : at::zeros_like(x).scatter(axis, x.argmax(axis, true), 1);
}

// Before opset 13, all axes from `axis` onward are normalized together.
auto over_axis(Tensor (*function)(const Tensor&, int64_t)) {
  return [function](const Node& node) -> Kernel {
    return [function, axis = node.attr<int64_t>("axis"), flattens = node.opset < 13](const Tensor& x) {
      return flattens ? function(flatten_at(x, axis), 1).reshape(x.sizes())
                      : function(x, normalize_axis(axis, x.dim()));
    };
  };
}

}  // namespace

Tensor gelu(const Tensor& x, bool approximate) {
  // These forms of 1 + erf and 1 + tanh do not cancel for negative x.
  if (!approximate) return x * 0.5 * at::erfc(x * (-std::numbers::sqrt2 / 2));
  return x * at::sigmoid((x + x * x * x * 0.044715) * (2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
}

Activation named_activation(std::string name, const std::function<float(float)>& next_alpha,
                            const std::function<float(float)>& next_beta) {
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (name == "relu") return [](const Tensor& x) { return at::relu(x); };
  if (name == "tanh") return [](const Tensor& x) { return at::tanh(x); };
  if (name == "sigmoid") return [](const Tensor& x) { return at::sigmoid(x); };
  if (name == "softsign") return softsign;
  if (name == "softplus") return softplus;
  if (name == "elu") return [alpha = next_alpha(1)](const Tensor& x) { return at::elu(x, alpha); };
  if (name == "leakyrelu") return [alpha = next_alpha(0.01F)](const Tensor& x) { return at::leaky_relu(x, alpha); };
  if (name == "thresholdedrelu") return [alpha = next_alpha(1)](const Tensor& x) { return at::where(x > alpha, x, 0); };
  if (name == "affine")
    return [alpha = next_alpha(1), beta = next_beta(0)](const Tensor& x) { return x * alpha + beta; };
  if (name == "scaledtanh") {
    return [alpha = next_alpha(1), beta = next_beta(1)](const Tensor& x) { return at::tanh(x * beta) * alpha; };
  }
  if (name == "parametricsoftplus") {
    return [alpha = next_alpha(1), beta = next_beta(1)](const Tensor& x) { return ops::softplus(x * beta) * alpha; };
  }
  require(name == "hardsigmoid", "'{}' is not a known activation", name);
  return [alpha = next_alpha(0.2F), beta = next_beta(0.5F)](const Tensor& x) { return hard_sigmoid(x, alpha, beta); };
}

void add_activation_ops(Registry& ops) {
  constexpr Carry kHalf = Carry::kHalfAsFloat;
  // Affine, ParametricSoftplus and ScaledTanh are retired, as is ThresholdedRelu's form before opset 10.
  for (const char* name : {"Affine", "Elu", "HardSigmoid", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh",
                           "Sigmoid", "Softplus", "Softsign", "ThresholdedRelu"}) {
    ops.add(name, 1, shared_activation).carry(kHalf).depends_on(Dependence::kInputs);
  }
  ops.add("Celu", 12, celu).carry(kHalf);
  ops.add("GeGLU", 29, gated_by(gelu_20)).carry(kHalf);
  ops.add("Gelu", 20, gelu_20).carry(kHalf);
  ops.add("HardSwish", 14, [](const Tensor& x) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); }).carry(kHalf);
  ops.add("Hardmax", 1, over_axis(hardmax));
  ops.add("LogSoftmax", 1, over_axis(log_softmax)).carry(kHalf);
  ops.add("Mish", 18, [](const Tensor& x) { return x * at::tanh(ops::softplus(x)); }).carry(kHalf);
  ops.add("PRelu", 1, prelu_1);
  ops.add("PRelu", 7, prelu_7);
  ops.add("Selu", 1, selu).carry(kHalf);
  ops.add("Shrink", 9, shrink).carry(kAsReal);
  ops.add("Softmax", 1, over_axis(softmax)).carry(kHalf);
  ops.add("SwiGLU", 28, gated_by(swish)).carry(kHalf);
  ops.add("Swish", 24, swish).carry(kHalf);
}

}  // namespace rushlight::ops
