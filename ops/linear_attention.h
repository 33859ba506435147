// The recurrent layers of hybrid language models. Each kernel serves the standard's operator and com.microsoft's,
// which has further attributes.
#pragma once

#include "ops/common.h"

namespace rushlight::ops {

Kernel causal_conv_with_state(const Node& node);
Kernel linear_attention(const Node& node);

}  // namespace rushlight::ops
