#include "ops/recurrent.h"

#include <algorithm>

#include "ops/activation.h"
#include "ops/families.h"
#include "ops/linear_algebra.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

// The weights and activations of one direction.
struct Direction {
  Tensor recurrence;  // Transposed.
  Tensor recurrent_bias;
  Tensor peepholes;
  std::span<const Activation> activations;
};

struct State {
  Tensor hidden;
  Tensor cell;
};

std::vector<Activation> activations_of(const Node& node, Cell cell, size_t directions) {
  static const std::array<Names, 3> kDefaults{{{"Tanh"}, {"Sigmoid", "Tanh"}, {"Sigmoid", "Tanh", "Tanh"}}};
  const Names& defaults = kDefaults[static_cast<size_t>(cell)];
  const Names names = node.attr<Names>("activations", defaults);
  require(!names.empty() && names.size() % defaults.size() == 0, "activations needs {} names for each direction",
          defaults.size());
  // Each list of parameters is used up in order, by the activations that take one.
  const auto reader = [&](const char* key) -> std::function<float(float)> {
    return [values = node.attr<Floats>(key, {}), next = size_t{0}](float fallback) mutable {
      return next < values.size() ? values[next++] : fallback;
    };
  };
  const auto next_alpha = reader("activation_alpha");
  const auto next_beta = reader("activation_beta");
  std::vector<Activation> activations;
  for (size_t i = 0; i < directions * defaults.size(); ++i) {
    activations.push_back(i < names.size() ? named_activation(names[i], next_alpha, next_beta)
                                           : activations[i - names.size()]);
  }
  return activations;
}

class Recurrent {
 public:
  Recurrent(const Node& node, Cell cell, Tensor (*round)(const Tensor&))
      : cell_(cell),
        round_(round),
        gates_(std::array{1, 3, 4}[static_cast<size_t>(cell)]),
        batch_first_(node.flag("layout")),
        linear_before_reset_(node.flag("linear_before_reset")),
        couples_gates_(node.flag("input_forget")),
        clip_(node.optional_attr<float>("clip")),
        hidden_size_(node.optional_attr<int64_t>("hidden_size")) {
    // "foward" is how the first GRU schema spells its default.
    const bool is_forward = node.attr<std::string>("direction", "foward") == "foward";
    const size_t direction = is_forward ? 0 : node.choice("direction", {"forward", "reverse", "bidirectional"});
    reversed_ = direction == 2 ? std::vector{false, true} : std::vector{direction == 1};
    activations_ = activations_of(node, cell, reversed_.size());
  }

  std::tuple<Tensor, Tensor, Tensor> operator()(const Tensor& input, const Tensor& w, const Tensor& r,
                                                const OptionalTensor& bias, const std::optional<Ints>& lengths,
                                                const OptionalTensor& initial_hidden,
                                                const OptionalTensor& initial_cell, const OptionalTensor& peepholes,
                                                Context& context) const {
    require(input.dim() == 3 && r.dim() == 3, "X and R must have rank 3");
    const Tensor x = time_first(input);
    const int64_t directions = std::ssize(reversed_);
    const int64_t batch = x.size(1);
    const int64_t hidden = hidden_size_.value_or(r.size(2));
    require(hidden == r.size(2), "hidden_size is {}, but R is {}", hidden, describe(r.sizes()));
    const auto shaped = [&](const OptionalTensor& given, std::string_view name, at::IntArrayRef shape) {
      if (given && given->sizes() != shape) fail("{} must have the shape {}", name, describe(shape));
      return given ? *given : at::zeros(shape, x.options());
    };
    const auto initial = [&](const OptionalTensor& given, std::string_view name) {
      return time_first(
          shaped(given, name, batch_first_ ? Ints{batch, directions, hidden} : Ints{directions, batch, hidden}));
    };
    shaped(r, "R", {directions, gates_ * hidden, hidden});
    shaped(w, "W", {directions, gates_ * hidden, x.size(2)});
    const Tensors biases = shaped(bias, "B", {directions, 2 * gates_ * hidden}).chunk(2, 1);
    const State first{initial(initial_hidden, "initial_h"), initial(initial_cell, "initial_c")};
    if (peepholes) shaped(peepholes, "P", {directions, 3 * hidden});
    const Tensor ends = lengths ? checked_lengths(*lengths, x) : Tensor{};

    Tensors outputs;
    Tensors hiddens;
    Tensors cells;
    const size_t each = activations_.size() / reversed_.size();
    for (size_t i = 0; i < reversed_.size(); ++i) {
      const auto d = static_cast<int64_t>(i);
      const Direction direction{r[d].t(), biases[1][d], peepholes ? (*peepholes)[d] : Tensor{},
                                std::span(activations_).subspan(i * each, each)};
      State state{first.hidden[d], first.cell[d]};
      outputs.push_back(
          unroll(affine_map(rounded(x), w[d].t(), biases[0][d]), direction, reversed_[i], ends, state, context));
      hiddens.push_back(state.hidden);
      cells.push_back(state.cell);
    }
    const Tensor y = at::stack(outputs, 1);
    return {batch_first_ ? y.permute({2, 0, 1, 3}) : y, time_first(at::stack(hiddens)), time_first(at::stack(cells))};
  }

 private:
  Tensor rounded(const Tensor& x) const { return round_ ? round_(x) : x; }
  Tensor time_first(const Tensor& x) const { return batch_first_ ? x.transpose(0, 1) : x; }

  // Undefined if every sequence has the full length.
  static Tensor checked_lengths(const Ints& lengths, const Tensor& x) {
    require(std::ssize(lengths) == x.size(1), "sequence_lens needs one length for each batch item");
    for (const int64_t length : lengths)
      require(length >= 0 && length <= x.size(0), "length {} is out of range", length);
    if (std::ranges::count(lengths, x.size(0)) == x.size(1)) return {};
    return upload(int_tensor(lengths), x.device()).unsqueeze(1);
  }

  Tensor unroll(const Tensor& projected, const Direction& direction, bool reversed, const Tensor& ends, State& state,
                Context& context) const {
    const int64_t steps = projected.size(0);
    if (steps == 0) return state.hidden.unsqueeze(0).narrow(0, 0, 0);
    Tensors outputs(static_cast<size_t>(steps));
    for (int64_t i = 0; i < steps; ++i) {
      context.check_cancelled();
      const int64_t time = reversed ? steps - 1 - i : i;
      const State next = step(projected[time], direction, state);
      const Tensor active = ends.defined() ? ends > time : Tensor{};
      state = ends.defined()
                  ? State{at::where(active, next.hidden, state.hidden), at::where(active, next.cell, state.cell)}
                  : next;
      outputs[static_cast<size_t>(time)] = ends.defined() ? at::where(active, next.hidden, 0) : next.hidden;
    }
    if (ends.defined()) state = {at::where(ends > 0, state.hidden, 0), at::where(ends > 0, state.cell, 0)};
    return at::stack(outputs);
  }

  Tensor activate(const Activation& activation, const Tensor& x) const {
    return activation(clip_ ? x.clamp(-*clip_, *clip_) : x);
  }

  State step(const Tensor& x, const Direction& direction, const State& state) const {
    if (cell_ == Cell::kGru) return {gru_step(x, direction, state.hidden), state.cell};
    const Tensor gates = x + affine_map(rounded(state.hidden), direction.recurrence, direction.recurrent_bias);
    return cell_ == Cell::kRnn ? State{activate(direction.activations[0], gates), state.cell}
                               : lstm_step(gates, direction, state.cell);
  }

  // The gates are update, reset, hidden.
  Tensor gru_step(const Tensor& x, const Direction& direction, const Tensor& hidden) const {
    const int64_t size = hidden.size(1);
    const auto recur = [&](const Tensor& from, int64_t first, int64_t count) {
      return affine_map(from, direction.recurrence.narrow(1, first, count),
                        direction.recurrent_bias.narrow(0, first, count));
    };
    const Tensor gates = activate(direction.activations[0], x.narrow(1, 0, 2 * size) + recur(hidden, 0, 2 * size));
    const Tensor update = gates.narrow(1, 0, size);
    const Tensor reset = gates.narrow(1, size, size);
    const Tensor carried_over =
        linear_before_reset_ ? reset * recur(hidden, 2 * size, size) : recur(reset * hidden, 2 * size, size);
    const Tensor candidate = activate(direction.activations[1], x.narrow(1, 2 * size, size) + carried_over);
    return (1 - update) * candidate + update * hidden;
  }

  // The gates are input, output, forget, cell.
  State lstm_step(const Tensor& gates, const Direction& direction, const Tensor& cell) const {
    const int64_t size = cell.size(1);
    const auto gate = [&](int64_t index, const Tensor& seen) {
      const Tensor sum = gates.narrow(1, index * size, size);
      const Tensor& peepholes = direction.peepholes;
      return activate(direction.activations[0],
                      peepholes.defined() ? sum + peepholes.narrow(0, index * size, size) * seen : sum);
    };
    const Tensor input = gate(0, cell);
    const Tensor forget = couples_gates_ ? 1 - input : gate(2, cell);
    const Tensor next_cell =
        forget * cell + input * activate(direction.activations[1], gates.narrow(1, 3 * size, size));
    return {gate(1, next_cell) * direction.activations[2](next_cell), next_cell};
  }

  Cell cell_;
  Tensor (*round_)(const Tensor&);
  int64_t gates_;
  bool batch_first_;
  bool linear_before_reset_;
  bool couples_gates_;
  std::optional<float> clip_;
  std::optional<int64_t> hidden_size_;
  std::vector<bool> reversed_;
  std::vector<Activation> activations_;
};

}  // namespace

Kernel recurrent_kernel(const Node& node, Cell cell, Tensor (*round)(const Tensor&)) {
  return Recurrent(node, cell, round);
}

void add_recurrent_ops(Registry& ops) {
  ops.add("GRU", 1, [](const Node& node) { return recurrent_kernel(node, Cell::kGru); }).carry(Carry::kHalfAsFloat);
  ops.add("LSTM", 1, [](const Node& node) { return recurrent_kernel(node, Cell::kLstm); }).carry(Carry::kHalfAsFloat);
  ops.add("RNN", 1, [](const Node& node) { return recurrent_kernel(node, Cell::kRnn); }).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
