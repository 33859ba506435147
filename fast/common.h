// What all parts of the fast plan share.
#pragma once

#include "kernels/common.h"
#include "ops/common.h"
#include "rushlight/plan.h"
#include "rushlight/rewrite.h"

namespace rushlight::fast {

using namespace kernels;
using namespace ops;

/// The domain of the fused operators.
inline const std::string kDomain = "rushlight";

/// Whether floats stay floats under the target's precision.
inline bool keeps_types(const Target& target) {
  return target.precision != Precision::kFloat64 && target.precision != Precision::kFloat16;
}
/// Whether, besides, the target is the CPU, which our own fused kernels serve.
inline bool has_fused_kernels(const Target& target) { return target.device.is_cpu() && keeps_types(target); }

inline bool is_half(ElementType type) { return type == ElementType::kFloat16 || type == ElementType::kBFloat16; }
inline bool is_float(const Value& value) { return value.is_tensor() && value.tensor().scalar_type() == at::kFloat; }

/// The struct of a fused node; null if the node is absent or of another kind.
template <class Details>
const Details* details_of(const Node* node) {
  return node ? std::any_cast<Details>(&node->details) : nullptr;
}

}  // namespace rushlight::fast
