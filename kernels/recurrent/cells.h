// LSTM and GRU with their usual activations and constant weights. The threads divide the directions and the batch.
#pragma once

#include "kernels/product/weights.h"

namespace rushlight::kernels {

struct RecurrentLayer {
  bool is_lstm = false;
  bool linear_before_reset = false;
  bool is_reversed = false;  ///< The first direction. A second one always is.
  /// As the standard operators take them, with the directions first.
  Tensor input_weights;
  Tensor recurrence;
  Tensor biases;
  bool rounds_operands = false;  ///< Of an LSTM's products: all of x at once, and each hidden state.
};

class RecurrentCells {
 public:
  using Round = void (*)(float* out, const float* in, int64_t count);

  /// `round` serves a layer that rounds its operands.
  RecurrentCells(const RecurrentLayer& layer, Round round);

  int64_t input_size() const { return directions_[0].input.depth(); }
  std::array<int64_t, 3> state_shape(int64_t batch) const { return {std::ssize(directions_), batch, size_}; }

  /// Takes a contiguous [steps, batch, input], and gives [steps, directions, batch, size]. It brings the two `states`,
  /// hidden and cell, from their first values to their last. `before_step` may throw, to end the run.
  Tensor operator()(const Tensor& x, const Tensors& states, c10::function_ref<void()> before_step) const;

 private:
  struct Direction {
    Weights input;
    Weights recurrence;
    std::optional<Weights> candidate_recurrence;  // GRU's third gate.
    Tensor input_bias;
    Tensor candidate_bias;
    bool reversed;
  };

  struct Walk;

  void run(int64_t index, int64_t first, int64_t rows, const Tensor& x, const Tensor& y, const Tensors& states,
           c10::function_ref<void()> before_step) const;
  void finish_lstm_step(const Walk& walk) const;
  void finish_gru_step(const Walk& walk, const float* inputs) const;

  Round round_;  // Null if the layer does not round.
  bool is_lstm_;
  bool linear_before_reset_;
  int64_t size_;
  int64_t width_;
  std::vector<Direction> directions_;
  simd::SpanOp sigmoid_ = simd::span_op("Sigmoid");
  simd::SpanOp tanh_ = simd::span_op("Tanh");
  simd::SpanOp multiply_ = simd::span_op("Mul");
};

}  // namespace rushlight::kernels
