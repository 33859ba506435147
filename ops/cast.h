#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// ONNX's Cast, strings included.
Value cast(const Value& value, ElementType to, Narrowing narrowing = {});

}  // namespace rushlight::ops
