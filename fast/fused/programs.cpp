// The operators that run programs: a stretch of small nodes, a Loop, a Scan.
#include <algorithm>

#include "fast/fused/operators.h"
#include "fast/program/program.h"
#include "ops/control_flow.h"
#include "rushlight/shape_cache.h"

namespace rushlight::fast {
namespace {

// A graph, with a program for each set of input shapes that it has met.
class Programs {
 public:
  Programs(const Graph& graph, const Target& target) : state_(std::make_shared<State>(graph, target)) {}

  // Null if the graph cannot be compiled for these inputs.
  template <class Describe>
  std::shared_ptr<const Program> find(const ShapeKey& key, const Describe& describe_arguments) const {
    const auto compile = [&] { return compile_program(state_->graph, describe_arguments(), state_->target); };
    // Most models see one set of shapes. Its program is kept for good, and so is lent without a lock or a count.
    const auto& [first_key, first] = state_->first.get([&] { return std::pair(key, compile()); });
    if (key == first_key) return {std::shared_ptr<void>(), first ? &*first : nullptr};
    auto found = state_->cache.get(key, compile, [](const auto& program) { return program ? program->bytes() : 0; });
    return *found ? std::shared_ptr<const Program>(found, &**found) : nullptr;
  }

 private:
  struct State {
    State(Graph given, const Target& wanted) : graph(std::move(given)), target(wanted) { bind_weights(graph); }
    Graph graph;
    Target target;
    Lazy<std::pair<ShapeKey, std::optional<Program>>> first;
    ShapeCache<std::optional<Program>> cache;
  };
  std::shared_ptr<const State> state_;
};

Kernel stretch(const Node& node, const Target& target) {
  return or_original(node, target, [programs = Programs(node.attr<Graph>("original"), target)](Call& call) {
    ShapeKey key;
    for (size_t i = 0; i < call.input_count(); ++i) {
      if (!call.input(i).is_tensor() || call.input(i).tensor().numel() > kMostRegisterElements) return false;
      key.add(call.input(i));
    }
    const auto program = programs.find(key, [&] {
      std::vector<Argument> arguments;
      for (size_t i = 0; i < call.input_count(); ++i) arguments.push_back(Argument::like(call.input(i)));
      return arguments;
    });
    if (!program) return false;
    Machine machine(*program);
    for (size_t i = 0; i < call.input_count(); ++i) machine.load(program->inputs[i], call.input(i).tensor());
    machine.run(program->setup);
    machine.run(program->body);
    for (size_t i = 0; i < call.output_count(); ++i) call.set(i, machine.read(program->outputs[i]));
    return true;
  });
}

// One output of a body, over all iterations.
class Stack {
 public:
  Stack(const Register& value, int64_t capacity) : value_(value), places_(value.places()) { reserve(capacity); }

  void push(const Machine& machine) {
    if (size_ == capacity_) reserve(2 * capacity_);
    copy_(data_ + size_++ * places_, machine.array + value_.offset, nullptr, nullptr, places_);
  }

  Tensor result() const {
    Ints shape = value_.shape;
    shape.insert(shape.begin(), size_);
    return value_.type == ElementType::kFloat ? storage_.narrow(0, 0, size_).view(shape)
                                              : from_places(data_, value_.type, shape);
  }

 private:
  void reserve(int64_t capacity) {
    const Tensor larger = allocate({capacity, places_});
    std::copy_n(data_, size_ * places_, larger.data_ptr<float>());
    std::tie(storage_, data_, capacity_) = std::tuple(larger, larger.data_ptr<float>(), capacity);
  }

  Register value_;
  int64_t places_;
  simd::SpanOp copy_ = simd::span_op("Copy");
  Tensor storage_;
  float* data_ = nullptr;
  int64_t size_ = 0;
  int64_t capacity_ = 0;
};

std::vector<Stack> stacks_from(const Program& program, size_t first_output, int64_t capacity) {
  std::vector<Stack> stacks;
  for (const Register& output : program.outputs | std::views::drop(first_output)) stacks.emplace_back(output, capacity);
  return stacks;
}

// Loads the inputs from `first` on, which the body takes in the same positions.
void load_inputs(Machine& machine, const Program& program, const Call& call, size_t first, size_t last) {
  for (size_t i = first; i < last; ++i) {
    if (call.input(i).is_tensor()) machine.load(program.inputs[i], call.input(i).tensor());
  }
}

void run_iteration(const Machine& machine, const Program& program, std::vector<Stack>& stacks, int64_t index,
                   const Context& context) {
  constexpr int64_t kIterationsBetweenChecks = 16;  // An iteration may take no longer than a check.
  if (index % kIterationsBetweenChecks == 0) context.check_cancelled();
  machine.run(program.body);
  for (Stack& stack : stacks) stack.push(machine);
  machine.run(program.commit);
}

Kernel compiled_loop(const Node& node, const Target& target) {
  static constexpr int64_t kFirstCapacity = 256;
  const size_t given = node.inputs.size() - node.captures;
  const auto attempt = [given, programs = Programs(node.attr<Graph>("body"), target)](Call& call) {
    const Value& condition = call.input(1);
    const int64_t limit = call.input(0).is_none() ? INT64_MAX : to_int(call.input(0).tensor());
    if (limit <= 0 ||
        (!condition.is_none() && (condition.element_type() != ElementType::kBool || to_int(condition.tensor()) == 0)))
      return false;
    ShapeKey key;
    for (size_t i = 1; i < call.input_count(); ++i) key.add(call.input(i));
    const auto program = programs.find(key, [&] {
      std::vector<Argument> arguments{
          {ElementType::kInt64, {}, true},
          {ElementType::kBool, condition.is_none() ? Ints{} : condition.shape().vec(), true, 0}};
      for (size_t i = 2; i < call.input_count(); ++i)
        arguments.push_back(i < given ? Argument::like(call.input(i), true, i - 1) : Argument::like(call.input(i)));
      return arguments;
    });
    if (!program || program->inputs[0].offset < 0) return false;
    Machine machine(*program);
    load_inputs(machine, *program, call, 2, call.input_count());
    float& keeps_going = machine.array[program->inputs[1].offset] = 1;
    const bool never_breaks = !call.input(0).is_none() && program->outputs[0].offset == program->inputs[1].offset;
    std::vector<Stack> stacks =
        stacks_from(*program, given - 1, never_breaks ? limit : std::min(limit, kFirstCapacity));
    machine.run(program->setup);
    for (int64_t i = 0; i < limit && keeps_going != 0; ++i) {
      machine.set_integer(program->inputs[0].offset, i);
      run_iteration(machine, *program, stacks, i, call.context());
    }
    for (size_t i = 2; i < given; ++i) call.set(i - 2, machine.read(program->inputs[i]));
    for (size_t i = 0; i < stacks.size(); ++i) call.set(given - 2 + i, stacks[i].result());
    return true;
  };
  return or_else(attempt, loop_kernel(node, target));
}

// The scanned inputs, each contiguous, with its steps first and in the order in which they are taken. None if a program
// cannot take them.
Tensors scanned_inputs(const Call& call, const ScanLayout& layout) {
  Tensors scanned;
  for (size_t i = 0; i < layout.input_axes.size(); ++i) {
    if (!is_float(call.input(layout.states + i))) return {};
    const Tensor& whole = call.input(layout.states + i).tensor();
    const Tensor steps_first = whole.movedim(normalize_axis(layout.input_axes[i], whole.dim()), 0);
    if (whole.numel() == 0 || whole.numel() / steps_first.size(0) > kMostRegisterElements) return {};
    scanned.push_back(dense(layout.input_reversed[i] != 0 ? steps_first.flip(0) : steps_first));
    if (scanned.back().size(0) != scanned[0].size(0)) return {};
  }
  return scanned;
}

void run_scan(const Program& program, const ScanLayout& layout, const Tensors& scanned, Call& call) {
  const size_t given = layout.states + scanned.size();
  Machine machine(program);
  load_inputs(machine, program, call, 0, layout.states);
  load_inputs(machine, program, call, given, call.input_count());
  struct Feed {
    const float* next;
    float* to;
    int64_t count;
  };
  std::vector<Feed> feeds;
  for (size_t i = layout.states; i < given; ++i) {
    const Register& input = program.inputs[i];
    if (input.offset >= 0)
      feeds.push_back({floats(scanned[i - layout.states]), machine.array + input.offset, input.count()});
  }
  const int64_t length = scanned[0].size(0);
  const simd::SpanOp copy = simd::span_op("Copy");
  std::vector<Stack> stacks = stacks_from(program, layout.states, length);
  machine.run(program.setup);
  for (int64_t step = 0; step < length; ++step) {
    for (Feed& feed : feeds)
      copy(feed.to, std::exchange(feed.next, feed.next + feed.count), nullptr, nullptr, feed.count);
    run_iteration(machine, program, stacks, step, call.context());
  }
  for (size_t i = 0; i < layout.states; ++i) call.set(i, machine.read(program.inputs[i]));
  for (size_t i = 0; i < stacks.size(); ++i) {
    const Tensor stack = layout.output_reversed[i] != 0 ? stacks[i].result().flip(0) : stacks[i].result();
    call.set(layout.states + i, stack.movedim(0, normalize_axis(layout.output_axes[i], stack.dim())));
  }
}

Kernel compiled_scan(const Node& node, const Target& target) {
  const auto attempt = [layout = ScanLayout(node), programs = Programs(node.attr<Graph>("body"), target)](Call& call) {
    const Tensors scanned = scanned_inputs(call, layout);
    if (scanned.empty()) return false;
    const size_t given = layout.states + scanned.size();
    const auto argument = [&](size_t i) -> Value {
      return i >= layout.states && i < given ? scanned[i - layout.states][0] : call.input(i);
    };
    ShapeKey key;
    for (size_t i = 0; i < call.input_count(); ++i) key.add(argument(i));
    const auto program = programs.find(key, [&] {
      std::vector<Argument> arguments;
      for (size_t i = 0; i < call.input_count(); ++i)
        arguments.push_back(
            Argument::like(argument(i), i < given, i < layout.states ? std::optional(i) : std::nullopt));
      return arguments;
    });
    if (program) run_scan(*program, layout, scanned, call);
    return program != nullptr;
  };
  return or_else(attempt, scan_kernel(node, target));
}

}  // namespace

void add_programs(Registry& ops) {
  add_fused(ops, "Compiled", stretch);
  add_fused(ops, "Loop", compiled_loop).depends_on(Dependence::kUnknown);
  add_fused(ops, "Scan", compiled_scan).depends_on(Dependence::kUnknown);
}

}  // namespace rushlight::fast
