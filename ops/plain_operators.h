#pragma once

#include "ops/attention.h"
#include "runtime/shapes/geometry.h"

namespace rushlight::ops {

/// Steps within a few operators for which a plan may bring a faster function.
struct TunedSteps {
  /// What does the work of `attend` for a target. It need not give the scores.
  Attend (*attention_for)(const Target& target);
  /// One axis of Resize, under the fast plan. The result is undefined if it declines.
  Tensor (*resample)(const Tensor& x, int64_t axis, const Taps& taps);
};

void add_plain_operators(Registry& ops, const TunedSteps& steps);

}  // namespace rushlight::ops
