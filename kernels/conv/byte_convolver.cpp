#include "kernels/conv/byte_convolver.h"

#include "kernels/conv/kind.h"
#include "kernels/simd/bytes.h"

namespace rushlight::kernels {
namespace {

// A float holds each whole number up to 2^24, and so any sum of so many products of two bytes.
constexpr int64_t kMostTapsInFloat = (1 << 24) / (UINT8_MAX * UINT8_MAX);

// [depth, outputs], in the order in which a window is read. Each segment is filled up to whole words with the zero
// point, so that whatever follows it in the input counts for nothing.
Tensor as_matrix(const Tensor& weights, const Tensor& zero_points, int64_t segment) {
  const Tensor segments = dense(weights.movedim(1, -1)).view({weights.size(0), -1, segment});
  const int64_t missing = round_up(segment, simd::kWord) - segment;
  if (missing == 0) return segments.flatten(1).t();
  const Tensor filling = zero_points.to(weights.scalar_type()).view({-1, 1, 1}).expand({-1, segments.size(1), missing});
  return at::cat({segments, filling}, 2).flatten(1).t();
}

// How many neighbouring groups go as one, so that their outputs fill a vector.
int64_t groups_to_merge(int64_t groups, int64_t outputs) {
  int64_t count = std::clamp<int64_t>(simd::kMaxLanes / (outputs / groups), 1, groups);
  while (groups % count != 0) --count;
  return count;
}

// The weights of such larger groups, in which each output has its zero point for the inputs of the others.
Tensor with_merged_groups(const Tensor& weights, const Tensor& zero_points, int64_t groups, int64_t count) {
  if (count == 1) return weights;
  const Tensor own = weights.reshape({groups / count, count, weights.size(0) / groups, -1});
  const Tensor merged = zero_points.to(weights.scalar_type())
                            .reshape({own.size(0), count, own.size(2), 1, 1})
                            .repeat({1, 1, 1, count, own.size(3)});
  for (int64_t i = 0; i < count; ++i) merged.select(3, i).select(1, i).copy_(own.select(1, i));
  Ints shape = weights.sizes().vec();
  shape[1] *= count;
  return merged.view(shape);
}

// The part of an output that starts at a row and a column.
Destination part_of(Destination whole, int64_t row, int64_t column) {
  const int64_t element = row * whole.stride + column;
  whole.data = static_cast<char*>(whole.data) + element * simd::bytes_of(whole.type);
  whole.epilogue = whole.epilogue.at(element, column);
  return whole;
}

}  // namespace

ByteConvolver::ByteConvolver(const Tensor& weights, const Tensor& scale, const Tensor& zero_point, int64_t groups,
                             bool is_dilated)
    : outputs_(weights.size(0)),
      group_inputs_(weights.size(1) * groups_to_merge(groups, outputs_)),
      reads_taps_(is_dilated || groups > 1),
      segment_(group_inputs_ * (reads_taps_ ? 1 : weights.size(-1))) {
  const Tensor zero_points = zero_point.expand({outputs_});
  if (kind_of(weights.sizes(), groups, false) == ConvolutionKind::kDepthwise &&
      weights.numel() / outputs_ <= kMostTapsInFloat) {
    taps_ = (weights.flatten(1).t().to(at::kFloat) - zero_points).contiguous();
    scales_ = column_scales(scale, outputs_);
    return;
  }
  const int64_t merged = groups_to_merge(groups, outputs_);
  const Tensor matrix = as_matrix(with_merged_groups(weights, zero_points, groups, merged), zero_points, segment_);
  for (int64_t first = 0, count = outputs_ / groups * merged; first < outputs_; first += count) {
    matrices_.emplace_back(matrix.narrow(1, first, count), scale.expand({outputs_}).narrow(0, first, count),
                           zero_points.narrow(0, first, count));
  }
}

ByteConvolver::Prepared ByteConvolver::prepare(at::IntArrayRef input_shape, const Geometry& geometry) const {
  Prepared prepared{as_planar(geometry), image_shape(input_shape[0], outputs_, geometry.output)};
  if (!matrices_.empty() && element_count(prepared.output_shape) > 0)
    prepared.windows.emplace(input_shape, prepared.planar, at::kByte, reads_taps_);
  return prepared;
}

void ByteConvolver::operator()(const Tensor& x, const Destination& y, const Prepared& prepared) const {
  prepared.windows ? by_products(x, y, prepared) : by_channels(x, y, prepared);
}

void ByteConvolver::by_products(const Tensor& x, const Destination& y, const Prepared& prepared) const {
  const WindowRows windows(x, *prepared.windows, static_cast<uint8_t>(y.scaling->input_zero_point),
                           segment_ % simd::kWord != 0);
  const int64_t pixels = element_count(prepared.output_shape) / outputs_;
  // Packing divides its own work, so it comes first.
  for (const QuantizedWeights& matrix : matrices_) matrix.weights().panels();
  const Panels& first = matrices_[0].weights().panels();
  const Grid grid{std::ssize(matrices_), pixels, first.columns, simd::products().panel_width, first.depth};
  for_each_block(grid, [&](const Block& block) {
    const QuantizedWeights& matrix = matrices_[static_cast<size_t>(block.matrix)];
    const simd::IntegerScaling scaling = matrix.completed(*y.scaling);
    Destination group = part_of(y, 0, block.matrix * first.columns);
    group.scaling = &scaling;
    Rows rows = windows.rows(0, pixels);
    rows.data = static_cast<const char*>(rows.data) + block.matrix * group_inputs_;
    multiply_block(rows, matrix.weights().panels(), group, block);
  });
}

// Products of single bytes fill no word, so they are done in floats, where they are exact too.
void ByteConvolver::by_channels(const Tensor& x, const Destination& y, const Prepared& prepared) const {
  simd::IntegerScaling scaling = *y.scaling;
  scaling.scales = scales_.data();
  const int64_t width = prepared.planar.output[1];
  Stencil(prepared.planar, outputs_, 0, simd::images().depthwise, floats(taps_))
      .slide_over_bytes(to_channels_last(x), scaling.input_zero_point, [&](int64_t row, const float* sums) {
        const Destination out = part_of(y, row * width, 0);
        simd::bytes().finish_sums(out.data, y.type, sums, width, outputs_, scaling, out.epilogue);
      });
}

}  // namespace rushlight::kernels
