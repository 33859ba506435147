#pragma once

#include "kernels/conv/kind.h"
#include "kernels/conv/window_rows.h"
#include "kernels/conv/winograd.h"
#include "kernels/onednn/onednn.h"
#include "kernels/product/weights.h"

namespace rushlight::kernels {

/// A convolution with constant weights, channels last. It chooses the method for each geometry.
class Convolver {
 public:
  using Kind = ConvolutionKind;

  Convolver(Tensor weights, int64_t groups, bool is_transposed);

  /// What follows from the shape of the input.
  struct Prepared {
    Geometry geometry;
    Geometry planar;
    Ints output_shape;
    bool tries_winograd = false;
    std::optional<WindowTable> windows;  ///< For a dense convolution.

    size_t bytes() const { return windows ? windows->bytes() : 0; }
  };
  Prepared prepare(at::IntArrayRef input_shape, Geometry geometry) const;

  /// Writes `y`. Returns false if no method fits the geometry, which happens only for Kind::kOther.
  bool operator()(const Sources& sources, const Tensor& y, const Prepared& prepared, const simd::Epilogue& steps) const;

  Kind kind() const { return kind_; }
  at::IntArrayRef weight_shape() const { return shape_; }
  int64_t outputs() const { return is_transposed_ ? shape_[1] * groups_ : shape_[0]; }
  /// Undefined for a dense convolution, which keeps only its `panels`, for a product with `WindowRows`.
  const Tensor& weights() const { return weights_; }
  const Panels& panels() const { return matrix_->panels(); }
  /// The kernel of a depthwise convolution.
  Stencil stencil(const Geometry& planar) const;

 private:
  void by_scattered_products(const Tensor& x, const Tensor& y, const Geometry& g, simd::Epilogue steps) const;
  bool by_library(const Tensor& x, const Tensor& y, const Geometry& g) const;

  int64_t groups_;
  bool is_transposed_;
  Tensor weights_;
  Ints shape_;
  Kind kind_;
  std::optional<Weights> matrix_;
  Winograd winograd_;
  Lazy<Tensor> depthwise_;
  Lazy<std::vector<Weights>> scattered_;
  Lazy<onednn::Convolution> library_;
};

}  // namespace rushlight::kernels
