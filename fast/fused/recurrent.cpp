#include "fast/fused/operators.h"
#include "ops/quantization.h"

namespace rushlight::fast {
namespace {

// Through DynamicQuantizeLinear and back.
void round_to_bytes(float* out, const float* in, int64_t count) {
  static const simd::SpanOp kQuantize = simd::span_op("Quantize");
  static const simd::SpanOp kDequantize = simd::span_op("Dequantize");
  const auto [low, high] = simd::rows().range(in, count);
  const auto [scale, zero_point] = dynamic_parameters(low, high);
  constexpr int64_t kBlock = 128;
  std::array<float, kBlock> scales;
  std::array<float, kBlock> zero_points;
  scales.fill(scale);
  zero_points.fill(zero_point);
  for (int64_t first = 0; first < count; first += kBlock) {
    kQuantize(out + first, in + first, scales.data(), zero_points.data(), std::min(kBlock, count - first));
    kDequantize(out + first, out + first, scales.data(), zero_points.data(), std::min(kBlock, count - first));
  }
}

Kernel recurrent(const Node& node, const Target& target) {
  return or_original(
      node, target, [cells = RecurrentCells(*details_of<RecurrentLayer>(&node), round_to_bytes)](Call& call) {
        if (!is_float(call.input(kX))) return false;
        const Tensor x = dense(call.input(kX).tensor());
        if (x.dim() != 3 || x.numel() == 0 || x.size(2) != cells.input_size()) return false;
        const Value& lengths = call.input(kLengths);
        if (!lengths.is_none() && to_ints(lengths.tensor()) != Ints(static_cast<size_t>(x.size(1)), x.size(0)))
          return false;
        Tensors states;
        for (const RecurrentInput input : {kHidden, kCell}) {
          const Value& given = call.input(input);
          const Tensor& state = states.emplace_back(allocate(cells.state_shape(x.size(1))));
          if (!given.is_none() && (!is_float(given) || given.shape() != state.sizes())) return false;
          given.is_none() ? state.zero_() : state.copy_(given.tensor());
        }
        call.set(0, cells(x, states, [&] { call.context().check_cancelled(); }));
        call.set(1, states[0]);
        call.set(2, states[1]);
        return true;
      });
}

}  // namespace

void add_fused_recurrent(Registry& ops) {
  for (const char* name : {"LSTM", "GRU"}) add_fused(ops, name, recurrent);
}

}  // namespace rushlight::fast
