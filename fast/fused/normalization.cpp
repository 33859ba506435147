#include "kernels/normalization.h"

#include <ATen/ExpandUtils.h>

#include "fast/fused/operators.h"

namespace rushlight::fast {
namespace {

Tensor normalize_on_device(const Tensor& x, const Normalize& how, const OptionalTensor& scale,
                           const OptionalTensor& bias) {
  if (how.centred) return at::layer_norm(x, x.size(-1), scale, bias, how.epsilon);
  const Tensor y = at::rms_norm(x, x.size(-1), scale, how.epsilon);
  return bias ? y + *bias : y;
}

Tensor normalize_on_host(const Tensor& x, const Normalize& how, const float* scale, const float* bias) {
  if (x.dim() == 3 && !scale && !bias && !x.is_contiguous() && is_channels_last(x))
    return normalize_channels_last(x, how.centred, how.epsilon);
  return map_rows(x, 2, [&](float* out, const float* row, int64_t width) {
    simd::rows().normalize(out, row, width, how.centred, how.epsilon, scale, bias);
  });
}

Kernel normalize(const Node& node) {
  return [how = *details_of<Normalize>(&node)](Tensor x, OptionalTensor scale, OptionalTensor bias) {
    require(x.scalar_type() == at::kFloat && x.dim() > 0, "the input must be float, of rank 1 or more");
    if (const OptionalTensor& vector = scale ? scale : bias; vector && vector->numel() != x.size(-1)) {
      require(x.size(-1) == 1, "a row has {} elements, but the scale or bias has {}", x.size(-1), vector->numel());
      x = x.expand(at::infer_size(x.sizes(), vector->sizes()));  // A row of equal numbers normalizes as one of them.
    }
    if (x.numel() == 0) return x;
    if (!x.is_cpu()) return normalize_on_device(x, how, scale, bias);
    const auto elements = [](OptionalTensor& vector) { return vector ? floats(*vector = dense(*vector)) : nullptr; };
    return normalize_on_host(x, how, elements(scale), elements(bias));
  };
}

}  // namespace

void add_fused_normalizations(Registry& ops) { add_fused(ops, "Normalize", normalize); }

}  // namespace rushlight::fast
