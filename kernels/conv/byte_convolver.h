#pragma once

#include "kernels/conv/window_rows.h"
#include "kernels/product/quantized.h"

namespace rushlight::kernels {

/// A convolution of uint8 with constant weights of 8 bits, over one or two axes, channels last. Its sums are exact.
class ByteConvolver {
 public:
  /// The scale and the zero point are for each output channel or for all. `is_dilated` concerns the last axis.
  ByteConvolver(const Tensor& weights, const Tensor& scale, const Tensor& zero_point, int64_t groups, bool is_dilated);

  /// What follows from the shape of the input.
  struct Prepared {
    Geometry planar;
    Ints output_shape;
    std::optional<WindowTable> windows;

    size_t bytes() const { return windows ? windows->bytes() : 0; }
  };
  Prepared prepare(at::IntArrayRef input_shape, const Geometry& geometry) const;

  /// The scaling of `y` lacks only what the weights decide.
  void operator()(const Tensor& x, const Destination& y, const Prepared& prepared) const;

 private:
  void by_products(const Tensor& x, const Destination& y, const Prepared& prepared) const;
  void by_channels(const Tensor& x, const Destination& y, const Prepared& prepared) const;

  int64_t outputs_;
  int64_t group_inputs_;
  bool reads_taps_;
  int64_t segment_;                         // The bytes that lie together in the input.
  std::vector<QuantizedWeights> matrices_;  // One for each group, unless the convolution is depthwise.
  Tensor taps_;                             // Else its weights less their zero points, as floats,
  Floats scales_;                           // and their scales.
};

}  // namespace rushlight::kernels
