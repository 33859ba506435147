#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// NumPy's matmul, with an error in ONNX's words where the shapes do not fit.
Tensor matmul(const Tensor& a, const Tensor& b);
Kernel gemm(const Node& node);

}  // namespace rushlight::ops
