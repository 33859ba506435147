// The layers that multiply by a constant matrix.
#include "fast/fused/epilogue.h"
#include "fast/fused/operators.h"
#include "kernels/onednn/onednn.h"
#include "kernels/product/quantized.h"

namespace rushlight::fast {
namespace {

using Multiply = std::function<void(const Tensor& x, const Tensor& y, const simd::Epilogue&)>;

Multiply float_product(const Layer& layer, [[maybe_unused]] const Target& target) {
  const std::optional<Codes>& codes = layer.as<Linear>()->codes;
#if RUSHLIGHT_WITH_ONEDNN
  if (!codes && target.precision == Precision::kBFloat16 && onednn::has_bfloat16())
    return onednn::BFloat16Product(layer.weights);
#endif
  return [weights = codes ? Weights(*codes) : Weights(layer.weights)](const Tensor& x, const Tensor& y,
                                                                      const simd::Epilogue& epilogue) {
    weights.multiply(x, {y.data_ptr(), weights.columns(), epilogue});
  };
}

Tensor allocate_product(const Tensor& x, int64_t depth, int64_t columns) {
  require(x.dim() > 0, "A cannot have rank 0");
  require(x.size(-1) == depth, "A has {} columns, but B has {} rows", x.size(-1), depth);
  at::DimVector shape(x.sizes());
  shape.back() = columns;
  return allocate(shape);
}

const Tensor& float_input(const Call& call) {
  require(is_float(call.input(0)), "the weights are float, so A must be too");
  return call.input(0).tensor();
}

Kernel linear(const Node& node, const Target& target) {
  const Layer& layer = *details_of<Layer>(&node);
  return [product = float_product(layer, target), depth = layer.depth(), columns = layer.weights.size(1),
          epilogue = BoundEpilogue(layer.epilogue), rank = layer.as<Linear>()->rank](Call& call) {
    const Tensor& x = float_input(call);
    require(x.dim() == rank.value_or(x.dim()), "A cannot have rank {}", x.dim());
    const Tensor y = allocate_product(x, depth, columns);
    call.set(0, epilogue.apply(call, y, [&](const simd::Epilogue& steps) { product(dense(x), y, steps); }));
  };
}

Kernel quantized_linear(const Node& node) {
  const Layer& layer = *details_of<Layer>(&node);
  const QuantizedLinear& form = *layer.as<QuantizedLinear>();
  return [weights = QuantizedWeights(layer.weights, form.scale, form.zero_point),
          epilogue = BoundEpilogue(layer.epilogue)](Call& call) {
    const Tensor& x = call.input(0).tensor();
    const simd::IntegerScaling scaling =
        weights.scaling({*floats(call.input(1).tensor()), *call.input(2).tensor().const_data_ptr<uint8_t>()});
    const Tensor y = allocate_product(x, weights.weights().depth(), weights.weights().columns());
    call.set(0, epilogue.apply(call, y, [&](const simd::Epilogue& steps) {
      weights.weights().multiply(x,
                                 {.data = y.data_ptr(), .stride = y.size(-1), .epilogue = steps, .scaling = &scaling});
    }));
  };
}

}  // namespace

void add_fused_products(Registry& ops) {
  add_fused(ops, "Linear", linear);
  add_fused(ops, "QuantizedLinear", quantized_linear);
}

}  // namespace rushlight::fast
