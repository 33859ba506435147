#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// NumPy's matmul, with an error in ONNX's words where the shapes do not fit.
Tensor matmul(const Tensor& a, const Tensor& b);
/// x * weights + bias, for a matrix of weights and a row of biases. Use it in place of at::addmm and at::linear, which
/// on CUDA follow the process's TF32 setting and not the run's.
Tensor affine_map(const Tensor& x, const Tensor& weights, const Tensor& bias);
Kernel gemm(const Node& node);

}  // namespace rushlight::ops
