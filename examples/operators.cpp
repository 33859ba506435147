// A library of operators: rushlight run MODEL --op-library libexample_operators.so
#include <rushlight/registry.h>

namespace {

// This runs once for each node, and what it returns on every run.
rushlight::Kernel soft_clip(const rushlight::Node& node) {
  const auto limit = node.attr<float>("limit", 1);
  rushlight::require(limit > 0, "the limit must be positive, not {}", limit);
  return [limit](const at::Tensor& x) { return x.div(limit).tanh().mul(limit); };
}

}  // namespace

void rushlight_add_operators(rushlight::Registry& registry) { registry.add("example:SoftClip", 1, soft_clip); }
