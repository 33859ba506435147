// LSTM and GRU with their usual activations and constant weights. Each direction runs on its own thread.
#include <algorithm>

#include "ops/fast/product.h"

namespace rushlight::ops::fast {
namespace {

// The inputs of the standard operators.
enum Input : uint8_t { kX, kW, kR, kB, kLengths, kHidden, kCell, kPeepholes };

int64_t gate_count(const Node& node) { return node.op_type == "LSTM" ? 4 : 3; }
int64_t direction_count(const Node& node) { return node.attr<std::string>("direction") == "bidirectional" ? 2 : 1; }

std::optional<Patch> lower_recurrent(const Node& node, const GraphView& graph) {
  const Names usual = node.is("LSTM") ? Names{"Sigmoid", "Tanh", "Tanh"} : Names{"Sigmoid", "Tanh"};
  const Names activations = node.attr<Names>("activations", {});
  for (size_t i = 0; i < activations.size(); ++i) {
    if (activations[i] != usual[i % usual.size()]) return std::nullopt;
  }
  const Tensor* w = float_constant(graph, node.inputs[kW]);
  const Tensor* r = float_constant(graph, node.inputs[kR]);
  if (!w || !r || w->dim() != 3 || r->dim() != 3 || w->numel() == 0 || node.has_input(kPeepholes)) return std::nullopt;
  if (node.opset < 7 || node.flag("layout") || node.flag("input_forget") || node.attributes.contains("clip"))
    return std::nullopt;
  const int64_t hidden = node.attr<int64_t>("hidden_size", r->size(2));
  if (hidden != r->size(2)) return std::nullopt;
  const Ints rows{direction_count(node), gate_count(node) * hidden};
  const Tensor no_bias = at::zeros({r->size(0), 2 * r->size(1)}, at::kFloat);
  const Tensor* bias = node.has_input(kB) ? float_constant(graph, node.inputs[kB]) : &no_bias;
  if (w->sizes().slice(0, 2) != rows || r->sizes().slice(0, 2) != rows || !bias || bias->sizes() != no_bias.sizes())
    return std::nullopt;

  Node fused = fused_node(node.op_type, node, node.inputs, node.attributes);
  fused.inputs.resize(kPeepholes);
  fused.attributes.insert({{"W", tensor_attribute(*w)}, {"R", tensor_attribute(*r)}, {"B", tensor_attribute(*bias)}});
  attach_original(fused, {node}, graph);
  return Patch::replace_with(std::move(fused));
}

struct Direction {
  Weights input;
  Weights recurrence;
  std::optional<Weights> candidate_recurrence;  // GRU's third gate.
  Tensor input_bias;
  Tensor candidate_bias;
  bool reversed;
};

// Some batch items on their way through one direction. Their rows are next to each other.
struct Walk {
  const Direction* direction;
  int64_t rows;
  float* hidden;
  float* cell;
  float* gates;
};

class Recurrent {
 public:
  explicit Recurrent(const Node& node)
      : is_lstm_(gate_count(node) == 4), linear_before_reset_(node.flag("linear_before_reset")) {
    const Tensor r = tensor_attr(node, "R");
    size_ = r.size(2);
    width_ = r.size(1);
    const size_t kind = node.choice("direction", {"forward", "reverse", "bidirectional"});
    for (int64_t d = 0; d < r.size(0); ++d) {
      const Tensors biases = tensor_attr(node, "B")[d].chunk(2);
      const int64_t joint = is_lstm_ ? width_ : 2 * size_;
      directions_.push_back({Weights(tensor_attr(node, "W")[d].t()), Weights(r[d].narrow(0, 0, joint).t()),
                             is_lstm_ ? std::nullopt : std::optional(Weights(r[d].slice(0, joint).t())),
                             biases[0] + pad_constant(biases[1].narrow(0, 0, joint), {0, width_ - joint}),
                             biases[1].slice(0, joint).contiguous(), kind == 1 || d == 1});
    }
  }

  bool operator()(Call& call) const {
    if (!is_float(call.input(kX))) return false;
    const Tensor x = dense(call.input(kX).tensor());
    if (x.dim() != 3 || x.numel() == 0 || x.size(2) != directions_[0].input.depth()) return false;
    const int64_t steps = x.size(0);
    const int64_t batch = x.size(1);
    const int64_t count = std::ssize(directions_);
    if (!call.input(kLengths).is_none() &&
        to_ints(call.input(kLengths).tensor()) != Ints(static_cast<size_t>(batch), steps))
      return false;
    Tensors states;
    for (const Input input : {kHidden, kCell}) {
      const Value& given = call.input(input);
      const Tensor& state = states.emplace_back(allocate({count, batch, size_}));
      if (!given.is_none() && (!is_float(given) || given.shape() != state.sizes())) return false;
      given.is_none() ? state.zero_() : state.copy_(given.tensor());
    }
    // In memory the directions lie side by side, which is how the next layer wants them.
    const Tensor y = allocate({steps, batch, count, size_});
    const int64_t parts = std::clamp<int64_t>(at::get_num_threads() / count, 1, batch);
    parallel_ranges(count * parts, steps * width_ * size_ / 4, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % parts * batch / parts;
        run(task / parts, first, (task % parts + 1) * batch / parts - first, x, y, states, call.context());
      }
    });
    call.set(0, y.transpose(1, 2));
    call.set(1, states[0]);
    call.set(2, states[1]);
    return true;
  }

 private:
  void run(int64_t index, int64_t first, int64_t rows, const Tensor& x, const Tensor& y, const Tensors& states,
           const Context& context) const {
    const Direction& direction = directions_[static_cast<size_t>(index)];
    const int64_t steps = x.size(0);
    const int64_t batch = x.size(1);
    Ints offsets;
    for (int64_t i = 0; i < steps * rows; ++i) offsets.push_back((i / rows * batch + first + i % rows) * x.size(2) * 4);
    const Tensor scratch = allocate({steps + 1, rows, width_});
    auto* projected = scratch.data_ptr<float>();
    multiply({floats(x), steps * rows, 0, offsets.data()}, direction.input.panels(),
             {projected, width_, {.bias = floats(direction.input_bias)}});

    const int64_t state_offset = (index * batch + first) * size_;
    const Walk walk{&direction, rows, states[0].data_ptr<float>() + state_offset,
                    states[1].data_ptr<float>() + state_offset, projected + steps * rows * width_};
    const int64_t count = std::ssize(directions_);
    auto* outputs = y.data_ptr<float>();
    for (int64_t i = 0; i < steps; ++i) {
      context.check_cancelled();
      const int64_t time = direction.reversed ? steps - 1 - i : i;
      const float* inputs = projected + time * rows * width_;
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

  void finish_lstm_step(const Walk& walk) const {
    for (int64_t row = 0; row < walk.rows; ++row)
      simd::rows().lstm_step(walk.hidden + row * size_, walk.cell + row * size_, walk.gates + row * width_, size_);
  }

  // The gates hold update and reset, and have room for the candidate. GRU has no cell, so that is scratch here.
  void finish_gru_step(const Walk& walk, const float* inputs) const {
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

  bool is_lstm_;
  bool linear_before_reset_;
  int64_t size_ = 0;
  int64_t width_ = 0;
  std::vector<Direction> directions_;
  simd::SpanOp sigmoid_ = simd::rows().span_op("Sigmoid");
  simd::SpanOp tanh_ = simd::rows().span_op("Tanh");
  simd::SpanOp multiply_ = simd::rows().span_op("Mul");
};

}  // namespace

void add_recurrent(Registry& ops) {
  for (const char* name : {"LSTM", "GRU"}) {
    add_fused(ops, name,
              [](const Node& node, const Target& target) { return or_original(node, target, Recurrent(node)); });
  }
  add_cpu_rule(ops, {"lower_recurrent", Stage::kLower, {"LSTM", "GRU"}, lower_recurrent});
}

}  // namespace rushlight::ops::fast
