// The layers that multiply by a constant matrix.
#include "fast/fused/epilogue.h"
#include "fast/fused/operators.h"
#include "kernels/onednn/onednn.h"
#include "kernels/product/weights.h"

namespace rushlight::fast {
namespace {

using Multiply = std::function<void(const Tensor& x, const Tensor& y, const simd::Epilogue&)>;

Multiply float_product(const Layer& layer, [[maybe_unused]] const Target& target) {
  const std::optional<Codes>& codes = layer.as<Linear>()->codes;
#if RUSHLIGHT_WITH_ONEDNN
  if (!codes && target.precision == Precision::kBFloat16 && onednn::has_bfloat16())
    return onednn::BFloat16Product(layer.weights.to(at::kFloat));
#endif
  return [weights = codes ? Weights(*codes) : Weights(layer.weights)](const Tensor& x, const Tensor& y,
                                                                      const simd::Epilogue& epilogue) {
    weights.multiply(x, {y.data_ptr(), weights.columns(), epilogue});
  };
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
    const Tensor y = allocate(product_shape(x, depth, columns, rank));
    call.set(0, epilogue.apply(call, y, [&](const simd::Epilogue& steps) { product(dense(x), y, steps); }));
  };
}

}  // namespace

at::DimVector product_shape(const Tensor& x, int64_t depth, int64_t columns, std::optional<int64_t> rank) {
  require(x.dim() > 0 && x.dim() == rank.value_or(x.dim()), "A cannot have rank {}", x.dim());
  require(x.size(-1) == depth, "A has {} columns, but B has {} rows", x.size(-1), depth);
  at::DimVector shape(x.sizes());
  shape.back() = columns;
  return shape;
}

void add_fused_products(Registry& ops) { add_fused(ops, "Linear", linear); }

}  // namespace rushlight::fast
