#include "kernels/normalization.h"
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

Kernel normalize(const Node& node, const Target& target) {
  return or_original(node, target, [how = *details_of<Normalize>(&node)](Call& call) {
    if (!is_float(call.input(0)) || !has_rows_along(call.input(0).tensor(), how.axis)) return false;
    const Tensor& x = call.input(0).tensor();
    std::array<OptionalTensor, 2> affine;
    for (size_t i = 0; i < affine.size(); ++i) {
      const Value& vector = call.input(1 + i);
      if (vector.is_none()) continue;
      if (!is_vector(vector, x.size(-1))) return false;
      affine[i] = vector.tensor();
    }
    call.set(0, x.is_cpu() ? normalize_on_host(x, how, floats(affine[0].value_or(Tensor{})),
                                               floats(affine[1].value_or(Tensor{})))
                           : normalize_on_device(x, how, affine[0], affine[1]));
    return true;
  });
}

}  // namespace

void add_fused_normalizations(Registry& ops) { add_fused(ops, "Normalize", normalize); }

}  // namespace rushlight::fast
