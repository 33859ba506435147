#include "fast/fused/epilogue.h"

#include <ATen/ExpandUtils.h>

#include <cmath>

namespace rushlight::fast {

BoundEpilogue::BoundEpilogue(const Epilogue& epilogue) : bias_(epilogue.bias), has_residual_(epilogue.has_residual) {
  if (bias_.defined()) bias_ = bias_.contiguous();
  steps_.bias = floats(bias_);
  if (!epilogue.activation) return;
  const Floats& parameters = epilogue.activation->parameters;
  if (epilogue.activation->clamps()) {
    steps_.clamps = true;
    steps_.low = parameters.empty() ? 0 : parameters[0];
    steps_.high = parameters.empty() ? HUGE_VALF : parameters[1];
  } else if (epilogue.activation->leaks()) {
    steps_.slope = parameters[0];
  } else {
    steps_.activation = epilogue.activation->function->apply;
  }
}

Tensor BoundEpilogue::residual_for(const Call& call, const Tensor& y) {
  const Tensor& residual = call.input(call.input_count() - 1).tensor();
  require(residual.scalar_type() == at::kFloat, "a float cannot be added to {}", name_of(residual.scalar_type()));
  if (!at::is_expandable_to(residual.sizes(), y.sizes())) return residual;
  return have_one_layout(residual, y) ? residual : allocate_like(y, at::kFloat).copy_(residual);
}

Tensor BoundEpilogue::activated(const Tensor& sum) const {
  simd::Epilogue rest = steps_;
  rest.bias = nullptr;
  simd::rows().finish(sum.data_ptr<float>(), sum.numel(), rest);
  return sum;
}

}  // namespace rushlight::fast
