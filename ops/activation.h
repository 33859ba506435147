#pragma once

#include <functional>

#include "ops/common.h"

namespace rushlight::ops {

using Activation = std::function<Tensor(const Tensor&)>;

/// An activation by its operator's name in any case, as recurrent and fused operators name them.
/// `next_alpha` and `next_beta` are asked for each parameter that it has, and are given its default.
Activation named_activation(std::string name, const std::function<float(float)>& next_alpha,
                            const std::function<float(float)>& next_beta);

Tensor gelu(const Tensor& x, bool approximate);

}  // namespace rushlight::ops
