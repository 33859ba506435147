#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// NumPy's matmul, with an error in ONNX's words where the shapes do not fit.
Tensor matmul(const Tensor& a, const Tensor& b);
/// `product` of the operands, whatever the process has chosen with torch.set_float32_matmul_precision or its like.
/// No thread can be exempt from those settings, so while one lowers the precision of floats, doubles stand in for them.
Tensor at_full_precision(Tensors operands, c10::function_ref<Tensor(const Tensors&)> product);
/// x * weights + bias, for a matrix of weights and a row of biases. Use it in place of at::addmm and at::linear, which
/// on CUDA follow the process's TF32 setting and not the run's.
Tensor affine_map(const Tensor& x, const Tensor& weights, const Tensor& bias);
Kernel gemm(const Node& node);

}  // namespace rushlight::ops
