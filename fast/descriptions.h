// The structs that fused nodes hold in `Node::details`. Rules write them, and later rules and kernels read them.
#pragma once

#include "fast/common.h"
#include "kernels/recurrent/cells.h"
#include "ops/conv.h"

namespace rushlight::fast {

struct Activation {
  const simd::PointwiseFunction* function = nullptr;
  Floats parameters;  ///< Its operands after the first.

  /// These two kinds are applied in registers, and only they may have parameters.
  bool clamps() const { return function->name == "Relu" || function->name == "Clip"; }
  bool leaks() const { return function->name == "LeakyRelu" || function->name == "PRelu"; }
};

/// What a layer does to its sums as it writes them, in this order.
struct Epilogue {
  Tensor bias;
  bool has_residual = false;  ///< It is the node's last input.
  std::optional<Activation> activation;
};

/// The weights are [depth, columns], of floats, 16-bit floats or bytes.
struct Linear {
  std::optional<int64_t> rank;  ///< That its input must have.
  std::optional<Codes> codes;   ///< If the weights have a few bits each. The layer's own are then these codes.
};

/// Conv or ConvTranspose. The inputs are images that stand side by side along the channels.
struct Conv {
  Convolution convolution;
  bool is_transposed = false;
  bool keeps_pixels = false;  ///< It has neither strides nor pads.
  bool is_dilated = false;
};

/// A BatchNormalization that no weights could absorb. Its own are a scale for each channel, and its inputs a Conv's.
struct ChannelAffine {
  Tensor mean;
};

/// What makes a Linear or a Conv multiply bytes. Its node's inputs are x, and a scale and a zero point of x that are
/// omitted if they are known at load.
struct Integers {
  enum Input : uint8_t { kBytes, kScale, kZeroPoint, kInputs };

  Tensor scale;  ///< Of the weights, for each output channel or for all. It is undefined until the sums are scaled.
  Tensor zero_point;
  simd::Quantization input;
  simd::Output gives = simd::Output::kFloats;
  simd::Quantization output;  ///< If it gives bytes.
};

/// A node with constant weights and an epilogue.
struct Layer {
  std::variant<Linear, Conv, ChannelAffine> form;
  Tensor weights;
  Epilogue epilogue;
  std::optional<Integers> integers;

  bool gives_floats() const { return !integers || integers->gives == simd::Output::kFloats; }
  /// Null if it has another form.
  template <class Form>
  const Form* as() const {
    return std::get_if<Form>(&form);
  }

  /// Of a product.
  int64_t depth() const { return as<Linear>() && as<Linear>()->codes ? as<Linear>()->codes->depth : weights.size(0); }
  /// The axis of the weights along which the output channels lie.
  int64_t channel_axis() const { return as<ChannelAffine>() || (as<Conv>() && !as<Conv>()->is_transposed) ? 0 : 1; }
  /// How many output channels each position along that axis serves.
  int64_t sharing_channels() const {
    return as<Conv>() && as<Conv>()->is_transposed ? as<Conv>()->convolution.groups : 1;
  }
  int64_t channels() const { return element_count({weights.size(channel_axis()), sharing_channels()}); }
};

/// Rules leave alone any scale above this or, for activations, below its reciprocal. So a product of two scales over a
/// third is a finite float.
inline constexpr float kLargestScale = 0x1p40F;

/// QuantizeLinear to uint8 and DequantizeLinear from it, by one constant scale and zero point.
struct Quantize : simd::Quantization {};
struct Dequantize : simd::Quantization {};

/// A depthwise convolution with the dense one before it, the 1x1 after it, or both.
struct SeparableConv {
  std::vector<Layer> chain;
};

/// Layer or RMS normalization over the last axis. The inputs are x, and two vectors of one length that may be omitted:
/// the scale and the bias.
struct Normalize {
  bool centred = false;
  float epsilon = 0;
};

/// Attention that a graph spells out.
struct SpelledAttention {
  enum Input : uint8_t {
    kQuery,
    kKeys,
    kValues,
    kBias,
    kQueryFactor,
    kKeyFactor,
    kScoreFactor,
    kScoreDivisor,
    /// With these two, keys and values are [batch, heads, repeats, length, size], and are yet to be given these shapes.
    kKeyShape,
    kValueShape,
    kInputs
  };
  int64_t axis = 0;  ///< Of the Softmax.
  bool nan_to_zero = false;
};

/// The inputs of LSTM and GRU. Their fused nodes have the same, and hold a `RecurrentLayer`.
enum RecurrentInput : uint8_t { kX, kW, kR, kB, kLengths, kHidden, kCell, kPeepholes };

}  // namespace rushlight::fast
