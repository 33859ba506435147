// Translates a graph's nodes into a program's instructions.
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "fast/fused/epilogue.h"
#include "fast/pointwise.h"
#include "fast/program/builder.h"
#include "kernels/product/weights.h"

namespace rushlight::fast {
namespace {

using Registers = std::vector<Register>;
using enum ElementType;

bool is_among(const Node& node, const std::set<std::string_view>& names) {
  return node.domain.empty() && names.contains(node.op_type);
}
bool is_fused(const Node& node, std::string_view op_type) { return node.domain == kDomain && node.op_type == op_type; }
bool is_reduction(const Node& node) { return is_among(node, {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"}); }
// Fused nodes that are compiled as the nodes that they stand for.
bool is_wrapper(const Node& node) { return is_fused(node, "Compiled") || is_fused(node, "Pointwise"); }

// What `bind_weights` makes of a Linear layer.
struct BoundLinear {
  std::optional<int64_t> rank;
  Weights weights;
  BoundEpilogue epilogue;
};

void require_supported(bool condition) { require(condition, "programs cannot hold this node"); }

// Functions that have no span kernel.
using Scalar = float (*)(float);
Scalar scalar_function(const Node& node) {
  if (node.is("Log")) return [](float x) { return std::log(x); };
  if (node.is("Softplus")) return [](float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); };
  return nullptr;
}

using OnIntegers = int64_t (*)(int64_t, int64_t);
OnIntegers integer_function(const Node& node) {
  static const std::unordered_map<std::string_view, OnIntegers> kFunctions{
      {"Add",
       [](int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b)); }},
      {"Sub",
       [](int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b)); }},
      {"Mul",
       [](int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b)); }},
      {"Equal", [](int64_t a, int64_t b) -> int64_t { return a == b; }},
      {"Less", [](int64_t a, int64_t b) -> int64_t { return a < b; }},
      {"LessOrEqual", [](int64_t a, int64_t b) -> int64_t { return a <= b; }},
      {"Greater", [](int64_t a, int64_t b) -> int64_t { return a > b; }},
      {"GreaterOrEqual", [](int64_t a, int64_t b) -> int64_t { return a >= b; }},
  };
  const auto found = kFunctions.find(node.op_type);
  return found == kFunctions.end() || !node.domain.empty() || node.opset < 7 ? nullptr : found->second;
}

class Compiler {
 public:
  explicit Compiler(const Target& target) : target_(target) {}

  Program compile(const Graph& graph, const std::vector<Argument>& arguments) {
    Program& program = builder_.program;
    require_supported(arguments.size() == graph.inputs.size());
    for (const Argument& argument : arguments)
      program.inputs.push_back(input_register(argument, graph.inputs[program.inputs.size()]));
    for (const Register& output : translate(graph, program.inputs)) program.outputs.push_back(builder_.placed(output));
    commit_states(arguments);
    program.image.resize(program.image.size() + simd::kMaxLanes);  // A vector may be read from the last place on.
    return std::move(program);
  }

 private:
  Register input_register(const Argument& argument, const ValueInfo& input) {
    if (input.name.empty()) return {};
    if (argument.type == kFloat && element_count(argument.shape) > kMostRegisterElements && !argument.varies) {
      return {.type = kFloat, .shape = argument.shape, .input = std::ssize(builder_.program.inputs)};
    }
    Register result = builder_.make(argument.type, argument.shape);
    result.varies = argument.varies;
    return result;
  }

  // A new state may be an old one, or part of it. Those are saved before any state is overwritten.
  void commit_states(const std::vector<Argument>& arguments) {
    Program& program = builder_.program;
    int64_t inputs_end = 0;
    for (const Register& input : program.inputs)
      inputs_end = std::max(inputs_end, input.offset < 0 ? 0 : input.offset + input.places());
    Instructions moves;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].next) continue;
      const Register& state = program.inputs[i];
      Register next = program.outputs.at(*arguments[i].next);
      require_supported(state.offset >= 0);
      if (next.offset == state.offset && next.shape == state.shape) continue;
      if (next.offset < inputs_end) {
        const Register saved = builder_.make(next.type, next.shape);
        program.commit.push_back(Builder::copy(saved, next));
        next = saved;
      }
      moves.push_back(Builder::copy(state, next));
    }
    std::ranges::move(moves, std::back_inserter(program.commit));
  }

  Registers translate(const Graph& graph, const Registers& inputs) {
    std::unordered_map<std::string, Register> values;
    for (const Constant& constant : graph.initializers) values[constant.name] = Builder::constant(constant.value);
    require_supported(inputs.size() == graph.inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) values[graph.inputs[i].name] = inputs[i];
    values[""] = {};
    for (const Node& node : graph.nodes) {
      Registers operands;
      for (const std::string& input : node.inputs) operands.push_back(values.at(input));
      const Registers results = translate(node, operands);
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.has_output(i)) values[node.outputs[i]] = results.at(i);
      }
    }
    Registers outputs;
    for (const ValueInfo& output : graph.outputs) outputs.push_back(values.at(output.name));
    return outputs;
  }

  Registers translate(const Node& node, const Registers& in) {
    require_supported(!target_.registry->is_users(node));
    if (is_wrapper(node)) return translate(node.attr<Graph>("original"), in);
    if (node.is("If")) return branch(node, in);
    if (const auto* layer = details_of<BoundLinear>(&node)) return {linear(*layer, in)};
    if (const auto* how = details_of<Normalize>(&node)) return {normalize(*how, in)};
    require_supported(node.domain != kDomain);
    if (const auto folded = fold(node, in)) return *folded;
    if (node.is("Gather") && in[1].known.is_none()) return {gather_by_counter(node, in[0], builder_.placed(in[1]))};
    if (is_movement(node)) return move(node, in);
    if (is_reduction(node)) return {reduce(node, in)};
    if (node.is("MatMul")) return {matmul(builder_.placed(in[0]), in[1])};
    if (node.is("Softmax")) return {softmax(node, builder_.placed(in[0]))};
    require_supported(!in.empty());
    return {in[0].type == kInt64 ? on_integers(node, in) : pointwise(node, in)};
  }

  std::vector<Value> run(const Node& node, std::vector<Value> inputs) const {
    Context context;
    return run_kernel(build_kernel(node, target_), std::move(inputs), node.outputs.size(), context);
  }

  // Shapes are known here, and so is whatever follows from them.
  std::optional<Registers> fold(const Node& node, const Registers& in) const {
    const Operator* op = target_.registry->find(node);
    if (!op || op->dependence == Dependence::kUnknown) return std::nullopt;
    std::vector<Value> inputs;
    for (size_t i = 0; i < in.size(); ++i) {
      const bool stands_in = in[i].known.is_none() && node.has_input(i);
      if (stands_in && op->dependence != Dependence::kInputShapes) return std::nullopt;
      inputs.push_back(stands_in ? at::empty({}, dtype_of(in[i].type)).expand(in[i].shape) : in[i].known);
    }
    Registers results;
    for (const Value& value : run(node, std::move(inputs))) results.push_back(Builder::constant(value));
    return results;
  }

  // The operator's own kernel, run on the places of the elements, says where each ends up.
  Registers move(const Node& node, const Registers& in) {
    const Registers data(in.begin(), node.is("Concat") ? in.end() : in.begin() + 1);
    std::vector<Value> inputs;
    for (size_t i = 0; i < in.size(); ++i) {
      require_supported(i < data.size() ? in[i].type == in[0].type : !node.has_input(i) || in[i].known.is_tensor());
      inputs.push_back(i < data.size() ? builder_.places_of(in[i]) : in[i].known);
    }
    Registers results;
    for (const Value& places : run(node, std::move(inputs))) {
      require_supported(in[0].type != kInt64 || places.tensor().numel() == 1);
      results.push_back(builder_.gathered(places.tensor(), data));
    }
    return results;
  }

  Register pointwise(const Node& node, const Registers& in) {
    if (const Scalar function = scalar_function(node)) {
      require_supported(in[0].type == kFloat);
      const Register result = builder_.make(kFloat, in[0].shape, in);
      builder_.emit(result, [function, from = builder_.placed(in[0]).offset, to = result.offset,
                             count = result.count()](const Machine& machine) {
        std::transform(machine.array + from, machine.array + from + count, machine.array + to, function);
      });
      return result;
    }
    const auto named = [&](const std::string& name) {
      return in[static_cast<size_t>(std::ranges::find(node.inputs, name) - node.inputs.begin())];
    };
    const std::optional<PointwiseOp> op = as_pointwise(node, [&](const std::string& name) { return named(name).type; });
    if (!op) fail("programs cannot hold this node");
    Registers operands;
    for (const PointwiseOp::Operand& operand : op->operands) {
      operands.push_back(operand.value.empty() ? Builder::constant(at::scalar_tensor(operand.number, at::kFloat))
                                               : named(operand.value));
      require_supported(!op->is("Clip") || operands.size() == 1 || operands.back().shape.empty());
    }
    return apply(op->function->apply, op->result, std::move(operands));
  }

  Register apply(simd::SpanOp function, ElementType type, Registers operands) {
    Ints shape;
    for (const Register& operand : operands) shape = at::infer_size(shape, operand.shape);
    const Register result = builder_.make(type, shape, operands);
    for (Register& operand : operands) operand = builder_.broadcast(operand, shape);
    builder_.emit(result, function, operands);
    return result;
  }

  Register on_integers(const Node& node, const Registers& in) {
    const int64_t a = builder_.placed(in[0]).offset;
    if (node.is("Cast")) {
      require_supported(node.opset >= 6);
      const ElementType type = element_type_from_number(node.attr<int64_t>("to"));
      if (type == kInt64) return in[0];
      const Register result = builder_.make(type, in[0].shape, in);
      builder_.emit(result, [a, to = result.offset, is_test = type == kBool](const Machine& machine) {
        machine.array[to] = static_cast<float>(is_test ? machine.integer(a) != 0 : machine.integer(a));
      });
      return result;
    }
    const OnIntegers function = integer_function(node);
    require_supported(function && in[1].type == kInt64);
    const bool is_test = !is_among(node, {"Add", "Sub", "Mul"});
    const Register result = builder_.make(is_test ? kBool : kInt64, at::infer_size(in[0].shape, in[1].shape), in);
    builder_.emit(result, [=, b = builder_.placed(in[1]).offset, to = result.offset](const Machine& machine) {
      const int64_t value = function(machine.integer(a), machine.integer(b));
      is_test ? void(machine.array[to] = static_cast<float>(value)) : machine.set_integer(to, value);
    });
    return result;
  }

  // Where the elements of an operand are at run time, without copying a large one into the array.
  std::function<const float*(const Machine&)> locate(const Register& value) {
    require_supported(value.type == kFloat);
    if (value.input >= 0)
      return [input = static_cast<size_t>(value.input)](const Machine& machine) {
        return floats(machine.large_inputs[input]);
      };
    if (value.known.is_tensor())
      return [kept = value.known.tensor().contiguous()](const Machine&) { return floats(kept); };
    return [offset = value.offset](const Machine& machine) { return machine.array + offset; };
  }

  Register gather_by_counter(const Node& node, const Register& data, const Register& index) {
    require_supported(index.type == kInt64);
    const int64_t axis = normalize_axis(node.attr<int64_t>("axis"), std::ssize(data.shape));
    const int64_t size = data.shape[static_cast<size_t>(axis)];
    const int64_t inner = element_count(at::IntArrayRef(data.shape).slice(static_cast<size_t>(axis) + 1));
    Ints shape = data.shape;
    shape.insert(shape.erase(shape.begin() + axis), index.shape.begin(), index.shape.end());
    const Register result = builder_.make(kFloat, shape, {data, index});
    builder_.emit(result, [=, source = locate(data), at = index.offset, to = result.offset, count = result.count(),
                           label = node.label()](const Machine& machine) {
      const int64_t given = machine.integer(at);
      require(given >= -size && given < size, "{}: index {} is out of range for an axis of size {}", label, given,
              size);
      const float* from = source(machine) + (given < 0 ? given + size : given) * inner;
      for (int64_t done = 0; done < count; done += inner)
        std::copy_n(from + done * size, inner, machine.array + to + done);
    });
    return result;
  }

  Register product_result(const Register& a, int64_t depth, int64_t columns, const Registers& sources) {
    require_supported(a.type == kFloat && !a.shape.empty() && a.shape.back() == depth);
    Ints shape = a.shape;
    shape.back() = columns;
    return builder_.make(kFloat, std::move(shape), sources);
  }

  Register linear(const BoundLinear& layer, const Registers& in) {
    const Weights& weights = layer.weights;
    const BoundEpilogue& epilogue = layer.epilogue;
    const Register a = builder_.placed(in[0]);
    require_supported(target_.precision == Precision::kModel &&
                      layer.rank.value_or(std::ssize(a.shape)) == std::ssize(a.shape));
    const Register result = product_result(a, weights.depth(), weights.columns(), in);
    require_supported(!epilogue.has_residual() ||
                      (in[1].type == kFloat && at::is_expandable_to(in[1].shape, result.shape)));
    const int64_t residual = epilogue.has_residual() ? builder_.broadcast(in[1], result.shape).offset : -1;
    builder_.emit(result, [=, panels = weights.panels(), from = a.offset, rows = a.count() / weights.depth(),
                           to = result.offset](const Machine& machine) {
      Destination destination{machine.array + to, weights.columns(), epilogue.steps()};
      if (residual >= 0) destination.epilogue.residual = machine.array + residual;
      multiply(Rows::of(machine.array + from, rows, panels.depth), panels, destination);
    });
    return result;
  }

  Register matmul(const Register& a, const Register& given) {
    require_supported(given.shape.size() == 1 || given.shape.size() == 2);
    const int64_t depth = given.shape[0];
    const int64_t columns = given.shape.size() == 2 ? given.shape[1] : 1;
    // Rows are read in whole vectors, which is safe inside the array, or if they are whole vectors.
    const Register b = columns % simd::kMaxLanes == 0 ? given : builder_.placed(given);
    Register result = product_result(a, depth, columns, {a, b});
    builder_.emit(result, [=, right = locate(b), from = a.offset, rows = a.count() / depth,
                           to = result.offset](const Machine& machine) {
      multiply(Rows::of(machine.array + from, rows, depth),
               {reinterpret_cast<const char*>(right(machine)), depth, columns, columns * 4},
               {machine.array + to, columns});
    });
    if (given.shape.size() == 1) result.shape.pop_back();
    return result;
  }

  // Emits `action(out, row)` for each row of `width` elements, where a row gives `out_width` of them.
  template <class Action>
  Register by_row(const Register& x, int64_t width, Ints shape, int64_t out_width, const Registers& sources,
                  Action action) {
    require_supported(x.type == kFloat);
    const Register result = builder_.make(kFloat, std::move(shape), sources);
    builder_.emit(result, [=, from = x.offset, rows = x.count() / width, to = result.offset](const Machine& machine) {
      for (int64_t row = 0; row < rows; ++row)
        action(machine, machine.array + to + row * out_width, machine.array + from + row * width);
    });
    return result;
  }

  static int64_t last_axis_size(int64_t axis, const Register& x) {
    require_supported(normalize_axis(axis, std::ssize(x.shape)) == std::ssize(x.shape) - 1);
    return x.shape.back();
  }

  Register softmax(const Node& node, const Register& x) {
    const int64_t width = last_axis_size(node.attr<int64_t>("axis"), x);
    return by_row(x, width, x.shape, width, {x}, [width](const Machine&, float* out, const float* row) {
      simd::rows().softmax(out, row, width, 1, nullptr, false);
    });
  }

  Register normalize(const Normalize& how, const Registers& in) {
    const Register x = builder_.placed(in[0]);
    const int64_t width = last_axis_size(-1, x);
    std::array<int64_t, 2> affine{-1, -1};
    for (size_t i = 0; i < affine.size(); ++i) {
      if (in[1 + i].type == kUndefined) continue;
      require_supported(in[1 + i].type == kFloat && in[1 + i].shape == Ints{width});
      affine[i] = builder_.placed(in[1 + i]).offset;
    }
    return by_row(x, width, x.shape, width, in, [=](const Machine& machine, float* out, const float* row) {
      const auto vector = [&](size_t i) { return affine[i] < 0 ? nullptr : machine.array + affine[i]; };
      simd::rows().normalize(out, row, width, how.centred, how.epsilon, vector(0), vector(1));
    });
  }

  // The reduced axes are moved to the end, so that each result is that of one row.
  Register reduce(const Node& node, const Registers& in) {
    require_supported(!node.has_input(1) || in[1].known.is_tensor());
    const auto rank = std::ssize(in[0].shape);
    Ints axes = normalize_axes(node.has_input(1) ? to_ints(in[1].known.tensor()) : node.attr<Ints>("axes", {}), rank);
    if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = axis_range(0, rank);
    std::ranges::sort(axes);
    const Register rows =
        builder_.gathered(builder_.places_of(in[0]).movedim(axes, axis_range(rank - std::ssize(axes), rank)), {in[0]});
    Ints shape = in[0].shape;
    for (const int64_t axis : axes | std::views::reverse) {
      node.flag("keepdims") ? void(shape[static_cast<size_t>(axis)] = 1) : void(shape.erase(shape.begin() + axis));
    }
    const int64_t width = rows.count() / element_count(shape);
    const auto total = node.is("ReduceMean") ? simd::rows().mean : simd::rows().sum;
    return by_row(rows, width, shape, 1, {rows},
                  [=, is_max = node.is("ReduceMax"), is_min = node.is("ReduceMin")](const Machine&, float* out,
                                                                                    const float* row) {
                    if (!is_max && !is_min) {
                      *out = total(row, width);
                      return;
                    }
                    const auto [lowest, highest] = simd::rows().range(row, width);
                    *out = is_max ? highest : lowest;
                  });
  }

  Registers branch(const Node& node, const Registers& in) {
    const Registers captured(in.begin() + 1, in.end());
    const std::array graphs{&node.attr<Graph>("then_branch"), &node.attr<Graph>("else_branch")};
    require_supported(in[0].type == kBool && in[0].count() == 1);
    if (in[0].known.is_tensor()) return translate(*graphs[in[0].known.tensor().item<bool>() ? 0 : 1], captured);
    Registers results;
    std::array<Instructions, 2> sides;
    for (size_t side = 0; side < sides.size(); ++side) {
      Instructions copies;
      sides[side] = builder_.conditionally([&] {
        const Registers outputs = translate(*graphs[side], captured);
        require_supported(outputs.size() == node.outputs.size());
        for (size_t i = 0; i < outputs.size(); ++i) {
          if (side == 0) results.push_back(builder_.make(outputs[i].type, outputs[i].shape));
          copies.push_back(Builder::copy(results[i], builder_.placed(outputs[i])));
        }
      });
      std::ranges::move(copies, std::back_inserter(sides[side]));
    }
    builder_.emit(results.at(0), [sides, test = in[0].offset](const Machine& machine) {
      machine.run(sides[machine.array[test] != 0 ? 0 : 1]);
    });
    return results;
  }

  const Target& target_;
  Builder builder_;
};

}  // namespace

bool is_movement(const Node& node) {
  return is_among(node, {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze",
                         "Tile", "Transpose", "Unsqueeze"});
}

bool is_compilable(const Node& node) {
  return is_wrapper(node) || is_fused(node, "Linear") || is_fused(node, "Normalize") || is_movement(node) ||
         is_reduction(node) || is_among(node, {"MatMul", "Softmax"}) || scalar_function(node);
}

void bind_weights(Graph& graph) {
  for (Node& node : graph.nodes) {
    for (Graph* subgraph : node.subgraphs()) bind_weights(*subgraph);
    const auto* layer = details_of<Layer>(&node);
    if (layer && layer->as<Linear>() && !layer->as<Linear>()->codes && !layer->integers) {
      node.details = BoundLinear{layer->as<Linear>()->rank, Weights(layer->weights), BoundEpilogue(layer->epilogue)};
    } else if (!details_of<Normalize>(&node)) {
      node.details.reset();  // No program holds such a node, and so none needs its weights.
    }
  }
}

std::optional<Program> compile_program(const Graph& graph, const std::vector<Argument>& arguments,
                                       const Target& target) {
  try {
    return Compiler(target).compile(graph, arguments);
  } catch (const Error&) {
    return std::nullopt;  // The nodes run one by one instead, and report whatever is wrong with them.
  } catch (const c10::Error&) {
    return std::nullopt;  // Likewise for shapes that libtorch refuses.
  }
}

}  // namespace rushlight::fast
