#pragma once

#include "ops/conv.h"
#include "ops/fast/epilogue.h"
#include "ops/fast/onednn/onednn.h"
#include "ops/fast/product.h"
#include "ops/fast/winograd.h"

namespace rushlight::ops::fast {

/// The kernel of rushlight:Conv and rushlight:ConvTranspose: constant weights, channels last.
class Conv {
 public:
  enum class Kind : uint8_t { kDense, kDepthwise, kOther };
  /// The first two kinds have one or two axes, and are not transposed.
  static Kind kind_of(const Node& node);

  explicit Conv(const Node& node);

  /// `call` supplies the residual, if there is one.
  Tensor operator()(const Sources& sources, const Call& call) const;

  int64_t rank() const { return std::ssize(shape_); }
  int64_t outputs() const { return transposed_ ? shape_[1] * convolution_.groups : shape_[0]; }
  const Epilogue& epilogue() const { return epilogue_; }
  /// Checks that an input of this shape fits.
  Geometry geometry(at::IntArrayRef input) const;
  /// The weights of a dense convolution, for a product with `WindowRows`.
  const Panels& panels() const { return matrix_->panels(); }
  /// The kernel of a depthwise convolution.
  Stencil stencil(const Geometry& planar) const;

 private:
  void compute(const Sources& sources, const Tensor& y, const Geometry& geometry, const simd::Epilogue& steps) const;
  void by_scattered_products(const Tensor& x, const Tensor& y, const Geometry& g, simd::Epilogue steps) const;
  void by_library(const Tensor& x, const Tensor& y, const Geometry& g) const;

  Convolution convolution_;
  bool transposed_;
  Kind kind_;
  Tensor weights_;  // A dense convolution keeps only `matrix_`.
  Ints shape_;
  Epilogue epilogue_;
  std::optional<Weights> matrix_;
  Winograd winograd_;
  Lazy<Tensor> depthwise_;
  Lazy<std::vector<Weights>> scattered_;
  Lazy<onednn::Convolution> library_;
};

}  // namespace rushlight::ops::fast
