// The vector kernels under the fast plan. Each is compiled for several instruction sets, and chosen at run time.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

namespace rushlight::simd {

/// No vector is wider than this many floats.
inline constexpr int64_t kMaxLanes = 16;

/// out[i] = f(a[i], b[i], c[i]), reading only the operands that f has. `out` may be one of them. Truth is 1 or 0.
using SpanOp = void (*)(float* out, const float* a, const float* b, const float* c, int64_t count);

/// A row of the table in pointwise.cpp.
struct PointwiseFunction {
  enum class Role : uint8_t {
    kArithmetic,  ///< Floats to a float.
    kActivation,  ///< The same, and a product or a convolution may apply it as it writes.
    kTest,        ///< Floats to a truth value.
    kLogic,       ///< Truth values to a truth value.
    kChoice,      ///< A truth value, and perhaps floats, to a float.
    kQuantizing,  ///< A float to a byte or back, by a scale and a zero point.
  };
  std::string_view name;  ///< That of the standard operator that it computes, if there is one.
  Role role;
  SpanOp apply;
  size_t input_count;
  std::vector<std::string_view> attributes;  ///< Their values are its further operands.
};
const std::vector<PointwiseFunction>& pointwise_functions();
/// Null if the table has no such row.
const PointwiseFunction* find_pointwise(std::string_view name);
/// For a name that the table is known to have.
inline SpanOp span_op(std::string_view name) { return find_pointwise(name)->apply; }

/// What a product or a convolution does to its sums, in this order. Every step keeps NaN.
struct Epilogue {
  const float* bias = nullptr;      ///< One for each column.
  const float* residual = nullptr;  ///< Laid out like the output.
  float slope = 1;                  ///< Of the negative values.
  bool clamps = false;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  SpanOp activation = nullptr;

  /// For the part of the output that starts at this element and column.
  Epilogue at(int64_t element, int64_t column) const {
    Epilogue moved = *this;
    if (bias) moved.bias += column;
    if (residual) moved.residual += element;
    return moved;
  }
};

/// The sum of a softmax's exponentials is `sum` times e^`highest`.
struct SoftmaxDivisor {
  float highest;
  float sum;
};

/// So many rows that lie `stride` apart.
struct Strided {
  const float* data;
  int64_t count;
  int64_t stride;
};

/// Functions of one row of floats.
struct RowKernels {
  void (*finish)(float* row, int64_t count, const Epilogue& epilogue);
  /// softmax(row * scale + bias), where `bias` may be null. With `nan_to_zero`, a row that would be NaN is 0.
  SoftmaxDivisor (*softmax)(float* out, const float* row, int64_t count, float scale, const float* bias,
                            bool nan_to_zero);
  void (*log_softmax)(float* out, const float* row, int64_t count);
  /// Layer or RMS normalization. `scale` and `bias` may be null.
  void (*normalize)(float* out, const float* row, int64_t count, bool centred, float epsilon, const float* scale,
                    const float* bias);
  /// The same down each of `columns` columns whose rows are `stride` apart.
  void (*normalize_columns)(float* out, const float* in, int64_t rows, int64_t stride, int64_t columns, bool centred,
                            float epsilon, const float* scale, const float* bias);
  /// A weighted sum of some rows of `in`, which are `count` long. Their numbers and weights lie `tap_stride` apart.
  /// The weights add up to 1, and so equal elements give exactly that element.
  void (*blend)(float* out, const float* in, int64_t count, const int64_t* rows, const float* weights, int64_t taps,
                int64_t tap_stride);
  /// out[column * out_stride + row] = in[row * in_stride + column]
  void (*transpose)(float* out, int64_t out_stride, const float* in, int64_t in_stride, int64_t rows, int64_t columns);
  /// out[m * out_stride + n] = rows[m] . others[n]
  void (*dots)(float* out, int64_t out_stride, Strided rows, Strided others, int64_t length);
  float (*sum)(const float* row, int64_t count);
  /// Means are summed in double, so that the mean of equal numbers is that number.
  float (*mean)(const float* row, int64_t count);
  /// Adds each of `columns` columns, whose rows are `stride` apart, to its sum.
  void (*add_columns)(double* sums, const float* in, int64_t rows, int64_t stride, int64_t columns);
  /// NaN if the row holds one.
  std::pair<float, float> (*range)(const float* row, int64_t count);
  void (*quantize)(uint8_t* out, const float* row, int64_t count, float scale, float zero_point);
  void (*widen_halves)(float* out, const void* halves, int64_t count);
  void (*round_to_halves)(void* halves, const float* row, int64_t count);
  /// `gates` holds input, output, forget and cell, each `count` long.
  void (*lstm_step)(float* hidden, float* cell, const float* gates, int64_t count);
};
const RowKernels& rows();

/// One output row of a channels-last window that treats each channel apart.
struct StencilRow {
  /// The kernels read this many pixels at a time, so tables of pixels are padded for a multiple of it.
  static constexpr int64_t kPixels = 7;

  const float* const* pixels = nullptr;  ///< For each row of the window, the pixels of the padded input row.
  int64_t table_width = 0;
  int64_t kernel_height = 0;
  int64_t kernel_width = 0;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t channels = 0;
  const float* weights = nullptr;  ///< [height, width, channels]
  float* out = nullptr;
  int64_t out_width = 0;
  Epilogue epilogue;
};

struct ImageKernels {
  void (*depthwise)(const StencilRow& row);
  void (*max_pool)(const StencilRow& row);
  /// The row's one weight is the number that the sums are divided by.
  void (*average_pool)(const StencilRow& row);
  /// Transforms nine taps, each `count` floats in whole vectors, into the first or the last 18 of 36 planes.
  void (*winograd_weights)(float* out, int64_t plane_stride, const float* taps, int64_t tap_stride, int64_t count,
                           bool last_half);
  /// Transforms a tile of 6x6 pixels into 36 planes. Returns the sum of (element * its channel's weight)^2.
  float (*winograd_input)(float* out, int64_t plane_stride, const float* const* pixels, int64_t channels,
                          const float* channel_weights);
  /// Adds min(|element| * its channel's weight, cap) over each of the four blocks of 2x2 pixels that make up the middle
  /// of such a tile to `sums`, row by row. It may stop as soon as all four are `enough`.
  void (*add_capped_sums)(float* sums, const float* const* pixels, int64_t channels, const float* channel_weights,
                          float cap, float enough);
  /// Transforms 36 planes into up to 4x4 pixels. Returns whether all sums were finite.
  bool (*winograd_output)(float* out, int64_t row_stride, int64_t height, int64_t width, const float* planes,
                          int64_t plane_stride, int64_t channels, const Epilogue& epilogue);
};
const ImageKernels& images();

}  // namespace rushlight::simd
