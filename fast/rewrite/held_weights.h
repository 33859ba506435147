// Weights that a file stores in few bits, behind a DequantizeLinear or a Cast to float. Those nodes are held back from
// folding until the stage kNarrow, where a layer may take the weights as they are stored.
#pragma once

#include "fast/rewrite/rules.h"

namespace rushlight::fast {

/// The inputs of a DequantizeLinear. Codes and zero points of any width are given as int8 or uint8.
struct ScaledWeights {
  Tensor codes;
  int64_t bits;
  Tensor scale;
  Tensor zero_point;            ///< With the shape of the scale.
  std::optional<int64_t> axis;  ///< Absent if there is one scale for all.
  int64_t block_size = 0;

  /// Of a matrix.
  ScaledWeights transposed() const;
  /// Whether each position along this axis has only one scale.
  bool goes_by(int64_t channel_axis) const { return !axis || (*axis == channel_axis && block_size == 0); }
};

/// Whether the node is one of those that are held back.
bool holds_weights(const Node& node, const GraphView& graph);
/// Smaller weights stay in cache as floats too.
bool is_worth_holding(const Tensor& matrix);

/// What stands behind a value, if such a node gives it.
std::optional<ScaledWeights> scaled_weights(const GraphView& graph, const std::string& value);
const Tensor* half_weights(const GraphView& graph, const std::string& value);

/// The integers of a layer that reads the float `x`, and the name of the bytes that it would read in place of that.
/// Nothing unless x is dequantized, and the sums would be exact.
std::optional<std::pair<Integers, std::string>> integers_for(const GraphView& graph, const std::string& x,
                                                             const ScaledWeights& weights, int64_t channel_axis);
/// The same for ConvInteger or MatMulInteger, whose weights have their channels along this axis.
std::optional<Integers> integers_of(const Node& node, const GraphView& graph, int64_t channel_axis);

}  // namespace rushlight::fast
