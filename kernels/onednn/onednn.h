// oneDNN's primitives, with their weights packed once.
#pragma once

#include <memory>

#include "kernels/simd/simd.h"
#include "runtime/shapes/geometry.h"

namespace rushlight::kernels::onednn {

/// Whether the processor multiplies bfloat16 natively.
bool has_bfloat16();

class Primitives;

/// A product with a constant [depth, columns] matrix. Both operands are rounded to bfloat16; the sums are float.
class BFloat16Product {
 public:
  explicit BFloat16Product(const Tensor& matrix);
  /// `x` and `y` are contiguous.
  void operator()(const Tensor& x, const Tensor& y, const simd::Epilogue& epilogue) const;

 private:
  std::shared_ptr<Primitives> primitives_;
};

/// A grouped, transposed or three-dimensional convolution, without its bias.
class Convolution {
 public:
  Convolution(const Tensor& weights, int64_t groups, bool transposed);
  /// `x` and `y` are channels-last. Returns false if oneDNN has no kernel for this geometry.
  bool operator()(const Tensor& x, const Tensor& y, const Geometry& geometry) const;

 private:
  std::shared_ptr<Primitives> primitives_;
  bool transposed_;
};

}  // namespace rushlight::kernels::onednn
