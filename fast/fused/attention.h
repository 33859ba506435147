#pragma once

#include "ops/attention.h"

namespace rushlight::fast {

/// The fused attention where the target has it, and otherwise the plain one. It gives only the result, not the scores.
ops::Attend attention_for(const Target& target);

}  // namespace rushlight::fast
