#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Ints = std::vector<int64_t>;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

/// The product of the sizes. Throws if one is negative, or if no tensor may be so large.
int64_t element_count(at::IntArrayRef shape);

}  // namespace RUSHLIGHT_API rushlight
