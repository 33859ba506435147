// Operators that draw random numbers. With a seed, each run repeats the same draws, on any device.
#include <cmath>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

// One node's stream of numbers, which goes on from iteration to iteration of a loop.
class Stream {
 public:
  explicit Stream(std::optional<float> seed) : seed_(std::make_shared<std::optional<float>>(seed)) {}
  explicit Stream(const Node& node) : Stream(node.optional_attr<float>("seed")) {}

  Tensor uniform(at::IntArrayRef shape, Context& context) const {
    return upload(at::rand(shape, generator(context), at::kDouble), context.device);
  }
  Tensor normal(at::IntArrayRef shape, Context& context) const {
    return upload(at::randn(shape, generator(context), at::kDouble), context.device);
  }

 private:
  at::Generator generator(Context& context) const { return context.generator(seed_.get(), *seed_); }
  std::shared_ptr<const std::optional<float>> seed_;
};

using Draw = std::function<Tensor(at::IntArrayRef shape, at::ScalarType dtype, Context&)>;

Draw normal(const Node& node) {
  return [stream = Stream(node), mean = node.attr<float>("mean"), scale = node.attr<float>("scale")](
             at::IntArrayRef shape, at::ScalarType dtype, Context& context) {
    return convert(stream.normal(shape, context) * scale + mean, dtype);
  };
}

Draw uniform(const Node& node) {
  return [stream = Stream(node), low = double{node.attr<float>("low")}, high = double{node.attr<float>("high")}](
             at::IntArrayRef shape, at::ScalarType dtype, Context& context) {
    const Tensor y = convert(stream.uniform(shape, context) * (high - low) + low, dtype);
    return y.masked_fill(y == high, low);  // Rounding may reach the end, which the interval leaves out.
  };
}

auto of_shape(Draw (*distribution)(const Node&)) {
  return [distribution](const Node& node) -> Kernel {
    return [draw = distribution(node), shape = node.attr<Ints>("shape"),
            dtype = dtype_attr(node, "dtype").value_or(at::kFloat)](Context& context) {
      return draw(shape, dtype, context);
    };
  };
}

auto like_input(Draw (*distribution)(const Node&)) {
  return [distribution](const Node& node) -> Kernel {
    return [draw = distribution(node), declared = dtype_attr(node, "dtype")](const Value& like, Context& context) {
      const at::ScalarType dtype = declared ? *declared : dtype_of(like.element_type());
      require(is_real(dtype), "it cannot draw {}; attribute 'dtype' must name a floating-point type", name_of(dtype));
      return draw(like.shape(), dtype, context);
    };
  };
}

Kernel bernoulli(const Node& node) {
  return [stream = Stream(node), dtype = dtype_attr(node, "dtype")](const Tensor& probability, Context& context) {
    return convert(stream.uniform(probability.sizes(), context) < probability.to(at::kDouble),
                   dtype.value_or(probability.scalar_type()));
  };
}

Kernel multinomial(const Node& node) {
  return [stream = Stream(node), samples = node.attr<int64_t>("sample_size"),
          dtype = dtype_attr(node, "dtype").value_or(at::kInt)](const Tensor& logits, Context& context) {
    require(logits.dim() == 2 && logits.size(1) > 0, "the input must have rank 2 and at least one class");
    const Tensor cumulative = at::softmax(logits, 1, at::kDouble).cumsum(1);
    const Tensor draws = stream.uniform({logits.size(0), samples}, context) * cumulative.slice(1, -1);
    return at::searchsorted(cumulative, draws, false, /*right=*/true).clamp_max(logits.size(1) - 1).to(dtype);
  };
}

Kernel dropout(const Node& node) {
  const auto seed = node.optional_attr<int64_t>("seed");
  // Before opset 7 the default is to train, but the files that leave it so are run for inference.
  return [stream = Stream(seed ? std::optional(static_cast<float>(*seed)) : std::nullopt),
          wants_mask = node.has_output(1), mask_is_bool = node.opset >= 10](
             const Tensor& x, std::optional<double> given_ratio, std::optional<int64_t> training, Context& context) {
    const at::ScalarType mask_dtype = mask_is_bool ? at::kBool : x.scalar_type();
    if (training.value_or(0) == 0)
      return std::tuple(x, wants_mask ? at::ones(x.sizes(), x.options().dtype(mask_dtype)) : Tensor{});
    const double ratio = given_ratio.value_or(0.5);
    require(ratio >= 0 && ratio < 1, "ratio {} is outside [0, 1)", ratio);
    const Tensor mask = stream.uniform(x.sizes(), context) >= ratio;
    return std::tuple(convert(convert(x, at::kDouble) * mask / (1 - ratio), x.scalar_type()), mask);
  };
}

}  // namespace

void add_random_ops(Registry& ops) {
  ops.add("Bernoulli", 15, bernoulli).depends_on(Dependence::kUnknown);
  ops.add("Dropout", 1, dropout).depends_on(Dependence::kUnknown);
  ops.add("Multinomial", 7, multinomial).depends_on(Dependence::kUnknown);
  ops.add("RandomNormal", 1, of_shape(normal)).depends_on(Dependence::kUnknown);
  ops.add("RandomNormalLike", 1, like_input(normal)).depends_on(Dependence::kUnknown);
  ops.add("RandomUniform", 1, of_shape(uniform)).depends_on(Dependence::kUnknown);
  ops.add("RandomUniformLike", 1, like_input(uniform)).depends_on(Dependence::kUnknown);
}

}  // namespace rushlight::ops
