#include "kernels/recurrent/cells.h"

#include <algorithm>

namespace rushlight::kernels {

// Some batch items on their way through one direction. Their rows are next to each other.
struct RecurrentCells::Walk {
  const Direction* direction;
  int64_t rows;
  float* hidden;
  float* cell;
  float* gates;
};

RecurrentCells::RecurrentCells(const RecurrentLayer& layer, Round round)
    : round_(layer.rounds_operands ? round : nullptr),
      is_lstm_(layer.is_lstm),
      linear_before_reset_(layer.linear_before_reset),
      size_(layer.recurrence.size(2)),
      width_(layer.recurrence.size(1)) {
  const Tensor& r = layer.recurrence;
  // The gates whose recurrence is one product. GRU's third must wait for the reset gate.
  const int64_t joint = is_lstm_ ? width_ : 2 * size_;
  for (int64_t d = 0; d < r.size(0); ++d) {
    const Tensors biases = layer.biases[d].chunk(2);
    directions_.push_back({Weights(layer.input_weights[d].t()), Weights(r[d].narrow(0, 0, joint).t()),
                           is_lstm_ ? std::nullopt : std::optional(Weights(r[d].slice(0, joint).t())),
                           biases[0] + at::constant_pad_nd(biases[1].narrow(0, 0, joint), {0, width_ - joint}),
                           biases[1].slice(0, joint).contiguous(), layer.is_reversed || d == 1});
  }
}

Tensor RecurrentCells::operator()(const Tensor& given, const Tensors& states,
                                  c10::function_ref<void()> before_step) const {
  const Tensor x = round_ ? allocate(given.sizes()) : given;
  if (round_) round_(x.data_ptr<float>(), floats(given), x.numel());
  const int64_t steps = x.size(0);
  const int64_t batch = x.size(1);
  const int64_t count = std::ssize(directions_);
  // In memory the directions lie side by side, which is how the next layer wants them.
  const Tensor y = allocate({steps, batch, count, size_});
  const int64_t parts =
      round_ ? 1 : std::clamp<int64_t>(thread_count() / count, 1, batch);  // Rounding spans the batch.
  // Threads that share a step wait for each other after it, so that pays only if it employs several times as many.
  const bool shares_steps = useful_threads(batch * width_ * size_) > 2 * count * parts;
  const auto run_tasks = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % parts * batch / parts;
      run(task / parts, first, (task % parts + 1) * batch / parts - first, x, y, states, before_step);
    }
  };
  // A step reads the recurrence from the cache, which takes a quarter as long as moving it would.
  shares_steps ? run_tasks(0, count * parts) : parallel_ranges(count * parts, steps * width_ * size_ / 4, run_tasks);
  return y.transpose(1, 2);
}

void RecurrentCells::run(int64_t index, int64_t first, int64_t rows, const Tensor& x, const Tensor& y,
                         const Tensors& states, c10::function_ref<void()> before_step) const {
  const Direction& direction = directions_[static_cast<size_t>(index)];
  const int64_t steps = x.size(0);
  const int64_t batch = x.size(1);
  Ints offsets;
  for (int64_t i = 0; i < steps * rows; ++i) offsets.push_back((i / rows * batch + first + i % rows) * x.size(2) * 4);
  const Scratch scratch(element_count({steps + 1, rows, width_}));
  float* projected = scratch.data();
  multiply({floats(x), steps * rows, 0, offsets.data()}, direction.input.panels(),
           {projected, width_, {.bias = floats(direction.input_bias)}});

  const int64_t state_offset = (index * batch + first) * size_;
  const Walk walk{&direction, rows, states[0].data_ptr<float>() + state_offset,
                  states[1].data_ptr<float>() + state_offset, projected + steps * rows * width_};
  const int64_t count = std::ssize(directions_);
  auto* outputs = y.data_ptr<float>();
  for (int64_t i = 0; i < steps; ++i) {
    before_step();
    const int64_t time = direction.reversed ? steps - 1 - i : i;
    const float* inputs = projected + time * rows * width_;
    if (round_) round_(walk.hidden, walk.hidden, rows * size_);  // An LSTM needs it for nothing else.
    multiply(Rows::of(walk.hidden, rows, size_), direction.recurrence.panels(),
             {.data = walk.gates,
              .stride = width_,
              .epilogue = {.residual = inputs, .activation = is_lstm_ ? nullptr : sigmoid_},
              .backwards = i % 2 == 1});
    is_lstm_ ? finish_lstm_step(walk) : finish_gru_step(walk, inputs);
    for (int64_t row = 0; row < rows; ++row)
      std::copy_n(walk.hidden + row * size_, size_, outputs + ((time * batch + first + row) * count + index) * size_);
  }
}

void RecurrentCells::finish_lstm_step(const Walk& walk) const {
  for (int64_t row = 0; row < walk.rows; ++row)
    simd::rows().lstm_step(walk.hidden + row * size_, walk.cell + row * size_, walk.gates + row * width_, size_);
}

// The gates hold update and reset, and have room for the candidate. GRU has no cell, so that is scratch here.
void RecurrentCells::finish_gru_step(const Walk& walk, const float* inputs) const {
  const auto apply = [&](simd::SpanOp op, float* out, const float* a, const float* b) {
    op(out, a, b, nullptr, size_);
  };
  for (int64_t row = 0; row < walk.rows && !linear_before_reset_; ++row) {
    apply(multiply_, walk.cell + row * size_, walk.hidden + row * size_, walk.gates + row * width_ + size_);
  }
  multiply(Rows::of(linear_before_reset_ ? walk.hidden : walk.cell, walk.rows, size_),
           walk.direction->candidate_recurrence->panels(),
           {walk.gates + 2 * size_, width_, {.bias = floats(walk.direction->candidate_bias)}});
  for (int64_t row = 0; row < walk.rows; ++row) {
    const float* update = walk.gates + row * width_;
    float* candidate = walk.gates + row * width_ + 2 * size_;
    float* hidden = walk.hidden + row * size_;
    if (linear_before_reset_) apply(multiply_, candidate, candidate, update + size_);
    simd::rows().finish(candidate, size_, {.bias = inputs + row * width_ + 2 * size_, .activation = tanh_});
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) hidden[i] = (1 - update[i]) * candidate[i] + update[i] * hidden[i];
  }
}

}  // namespace rushlight::kernels
