// Operators that own subgraphs.
#include "ops/control_flow.h"

#include <algorithm>

#include "ops/families.h"
#include "rushlight/device.h"
#include "rushlight/plan.h"
#include "rushlight/schema.h"

namespace rushlight::ops {
namespace {

using Values = std::vector<Value>;

// About the bytes of a tensor without its elements. An endless loop must meet the limit on a tensor's size.
constexpr int64_t kTensorOverhead = 256;

bool truth_of(const Value& condition) { return to_int(condition.tensor()) != 0; }

Values inputs_of(const Call& call, size_t first, size_t count) {
  Values values;
  for (size_t i = first; i < first + count; ++i) values.push_back(call.input(i));
  return values;
}

// A compiled subgraph, which is also given the values that it captures.
class Body {
 public:
  Body(const Node& node, std::string_view key, const Target& target, size_t inputs, size_t outputs)
      : captures_(node.captures), plan_(node.attr<Graph>(key), target), outline_(outline_of(node.attr<Graph>(key))) {
    require(plan_.input_count() == inputs + captures_, "'{}' must take {} inputs, not {}", key, inputs,
            plan_.input_count() - captures_);
    require(plan_.output_count() == outputs, "'{}' must give {} outputs, not {}", key, outputs, plan_.output_count());
  }

  Values run(Values inputs, const Call& call) const {
    return plan_.run(with_captures(std::move(inputs), call), call.context());
  }

  // What the outputs from `first` on would stack to, if the body never ran. ONNX's inference from the actual
  // inputs comes first, then what the file declares; a size that neither knows is 0.
  Values stacks_of_nothing(Values inputs, const Call& call, size_t first, const Ints& axes) const {
    const std::vector<Type> inferred = infer_types(with_captures(std::move(inputs), call));
    Values stacks;
    for (size_t i = first; i < inferred.size(); ++i) {
      const Type& declared = outline_->outputs[i].type;
      Ints shape = settle_shape(inferred[i], declared);
      shape.insert(shape.begin() + normalize_axis(axes.empty() ? 0 : axes[i - first], std::ssize(shape) + 1), 0);
      ElementType element = inferred[i].element != ElementType::kUndefined ? inferred[i].element : declared.element;
      if (element == ElementType::kUndefined) element = ElementType::kFloat;
      stacks.push_back(element == ElementType::kString ? Value(Strings{shape, {}})
                                                       : at::empty(shape, call.context().options(dtype_of(element))));
    }
    return stacks;
  }

 private:
  // A small captured tensor may hold a shape, axes or scales, so inference is given its elements too.
  std::vector<Type> infer_types(const Values& inputs) const {
    Graph graph = *outline_;
    std::vector<Type> types;
    for (const Value& input : inputs) {
      const bool is_captured = types.size() >= inputs.size() - captures_;
      std::string& name = graph.inputs[types.size()].name;
      if (is_captured && !name.empty() && input.is_tensor() && input.tensor().numel() <= kLargestHostTensor)
        graph.initializers.push_back({std::exchange(name, ""), move_to(at::kCPU, input)});
      types.push_back(Type::of(input));
    }
    return infer_output_types(graph, types);
  }

  static Ints settle_shape(const Type& inferred, const Type& declared) {
    const std::vector<Dimension> stated = declared.shape.value_or(std::vector<Dimension>{});
    const std::vector<Dimension> dimensions = inferred.shape.value_or(stated);
    Ints shape;
    for (size_t i = 0; i < dimensions.size(); ++i) {
      const int64_t fallback = stated.size() == dimensions.size() ? stated[i].size.value_or(0) : 0;
      shape.push_back(std::max<int64_t>(dimensions[i].size.value_or(fallback), 0));
    }
    return shape;
  }

  Values with_captures(Values inputs, const Call& call) const {
    for (size_t i = call.input_count() - captures_; i < call.input_count(); ++i) inputs.push_back(call.input(i));
    return inputs;
  }

  size_t captures_;
  Plan plan_;
  std::shared_ptr<const Graph> outline_;
};

template <class Iteration>
Values in_iteration(Context& context, int64_t index, const Iteration& iteration) {
  context.begin_iteration(index);
  return in_context([&] { return text("iteration {}", index); }, iteration);
}

Kernel if_kernel(const Node& node, const Target& target) {
  const size_t outputs = node.outputs.size();
  return [then_plan = Plan(node.attr<Graph>("then_branch"), target),
          else_plan = Plan(node.attr<Graph>("else_branch"), target), outputs](Call& call) {
    const Plan& branch = truth_of(call.input(0)) ? then_plan : else_plan;
    require(branch.output_count() == outputs, "the branch must give {} outputs, not {}", outputs,
            branch.output_count());
    Values captured;
    for (size_t i = 1; i < call.input_count(); ++i) captured.push_back(call.take(i));
    Values results = branch.run(std::move(captured), call.context());
    for (size_t i = 0; i < outputs; ++i) call.set(i, std::move(results[i]));
  };
}

// One of a Scan's inputs, cut along its axis.
class Slices {
 public:
  Slices(const Value& value, int64_t axis, bool reversed) : carrier_(Carry::kBits, {&value, 1}), reversed_(reversed) {
    const Tensor whole = carrier_.encode(value);
    tensor_ = whole.movedim(normalize_axis(axis, whole.dim()), 0);
  }
  int64_t size() const { return tensor_.size(0); }
  void truncate(int64_t length) { tensor_ = tensor_.narrow(0, 0, length); }
  Value operator[](int64_t index) const { return carrier_.decode(tensor_[reversed_ ? size() - 1 - index : index]); }
  Value placeholder() const { return carrier_.decode(at::zeros(tensor_.sizes().slice(1), tensor_.options())); }

 private:
  Carrier carrier_;
  Tensor tensor_;
  bool reversed_;
};

// Returns the final states, then the scan outputs.
Values scan(const Body& body, const ScanLayout& layout, Values states, const std::vector<Slices>& inputs,
            const Call& call) {
  const int64_t length = inputs[0].size();
  for (const Slices& input : inputs)
    require(input.size() == length, "the scan inputs have lengths {} and {}", length, input.size());
  std::vector<Values> scanned(layout.output_axes.size());
  for (int64_t step = 0; step < length; ++step) {
    for (const Slices& input : inputs) states.push_back(input[step]);
    states = in_iteration(call.context(), step, [&] { return body.run(std::move(states), call); });
    for (size_t i = 0; i < scanned.size(); ++i) scanned[i].push_back(std::move(states[layout.states + i]));
    states.resize(layout.states);
  }
  if (length == 0) {
    Values arguments = states;
    for (const Slices& input : inputs) arguments.push_back(input.placeholder());
    std::ranges::move(body.stacks_of_nothing(std::move(arguments), call, layout.states, layout.output_axes),
                      std::back_inserter(states));
    return states;
  }
  for (size_t i = 0; i < scanned.size(); ++i) {
    if (layout.output_reversed[i] != 0) std::ranges::reverse(scanned[i]);
    states.push_back(concatenate(scanned[i], layout.output_axes[i], true));
  }
  return states;
}

Body scan_body(const Node& node, const Target& target, const ScanLayout& layout) {
  return {node, "body", target, layout.states + layout.input_axes.size(), layout.states + layout.output_axes.size()};
}

// Opset 8 scans axis 1 of each batch item apart, up to its own length, and pads the outputs.
Kernel scan_8(const Node& node, const Target& target) {
  const ScanLayout layout(node);
  return [layout, body = scan_body(node, target, layout)](Call& call) {
    std::vector<Slices> batches;
    for (size_t i = 0; i < layout.states + layout.input_axes.size(); ++i)
      batches.emplace_back(call.input(1 + i), 0, false);
    const Ints lengths = call.input(0).is_none() ? Ints{} : to_ints(call.input(0).tensor());
    require(lengths.empty() || std::ssize(lengths) == batches[0].size(),
            "sequence_lens needs one length for each batch item");
    std::vector<Values> results(call.output_count());
    for (int64_t item = 0; item < batches[0].size(); ++item) {
      Values states;
      std::vector<Slices> inputs;
      for (size_t i = 0; i < layout.states; ++i) states.push_back(batches[i][item]);
      for (const int64_t reversed : layout.input_reversed)
        inputs.emplace_back(batches[layout.states + inputs.size()][item], 0, reversed != 0);
      const int64_t full = inputs[0].size();
      const int64_t length = lengths.empty() ? full : lengths[static_cast<size_t>(item)];
      require(length >= 0 && length <= full, "length {} is out of range", length);
      for (Slices& input : inputs) input.truncate(length);
      const Values outputs = scan(body, layout, std::move(states), inputs, call);
      const auto pad = [&](const Tensor& x) {
        return pad_constant(x.movedim(0, -1), {0, full - length}).movedim(-1, 0);
      };
      for (size_t i = 0; i < results.size(); ++i)
        results[i].push_back(i < layout.states ? outputs[i] : carried(Carry::kBits, outputs[i], pad));
    }
    for (size_t i = 0; i < results.size(); ++i) call.set(i, concatenate(results[i], 0, true));
  };
}

Kernel sequence_map(const Node& node, const Target& target) {
  const size_t inputs = node.inputs.size() - node.captures;
  return [inputs, body = Body(node, "body", target, inputs, node.outputs.size())](Call& call) {
    const size_t length = call.input(0).sequence().items.size();
    std::vector<Sequence> results(call.output_count());
    for (size_t item = 0; item < length; ++item) {
      Values arguments = inputs_of(call, 0, inputs);
      for (Value& argument : arguments) {
        if (!argument.is_sequence()) continue;
        require(argument.sequence().items.size() == length, "the sequences differ in length");
        argument = Value(argument.sequence().items[item]);
      }
      Values outputs = in_iteration(call.context(), static_cast<int64_t>(item),
                                    [&] { return body.run(std::move(arguments), call); });
      for (size_t i = 0; i < results.size(); ++i) results[i].items.push_back(std::move(outputs[i]));
    }
    for (size_t i = 0; i < results.size(); ++i) call.set(i, std::move(results[i]));
  };
}

}  // namespace

ScanLayout::ScanLayout(const Node& node) {
  const size_t given = node.inputs.size() - node.captures - (node.opset < 9 ? 1 : 0);
  const auto scanned = static_cast<size_t>(node.attr<int64_t>("num_scan_inputs"));
  require(scanned > 0 && scanned <= given && given <= node.inputs.size(), "num_scan_inputs is out of range");
  states = given - scanned;
  const size_t body_outputs = node.attr<Graph>("body").outputs.size();
  require(body_outputs >= std::max(states, node.outputs.size()), "'body' gives too few outputs");
  const auto list = [&](std::string_view key, size_t count) {
    const Ints values = node.attr<Ints>(key, Ints(count));
    require(values.size() == count, "'{}' must have {} elements", key, count);
    return values;
  };
  input_axes = list("scan_input_axes", scanned);
  input_reversed = list(node.opset < 9 ? "directions" : "scan_input_directions", scanned);
  output_axes = list("scan_output_axes", body_outputs - states);
  output_reversed = list("scan_output_directions", body_outputs - states);
}

Kernel scan_kernel(const Node& node, const Target& target) {
  const ScanLayout layout(node);
  return [layout, body = scan_body(node, target, layout)](Call& call) {
    std::vector<Slices> inputs;
    for (size_t i = 0; i < layout.input_axes.size(); ++i) {
      inputs.emplace_back(call.input(layout.states + i), layout.input_axes[i], layout.input_reversed[i] != 0);
    }
    Values results = scan(body, layout, inputs_of(call, 0, layout.states), inputs, call);
    for (size_t i = 0; i < results.size(); ++i) call.set(i, std::move(results[i]));
  };
}

Kernel loop_kernel(const Node& node, const Target& target) {
  const size_t given = node.inputs.size() - node.captures;
  const size_t states = std::max<size_t>(given, 2) - 2;
  const size_t outputs =
      std::max({node.outputs.size(), states, std::max<size_t>(node.attr<Graph>("body").outputs.size(), 1) - 1});
  return [=, body = Body(node, "body", target, 2 + states, 1 + outputs), has_limit = given > 0 && node.has_input(0),
          has_condition = given > 1 && node.has_input(1)](Call& call) {
    const int64_t limit = has_limit ? to_int(call.input(0).tensor()) : INT64_MAX;
    // The body's inputs: the iteration number, the condition, the states.
    Values carried_values{int_scalar(0),
                          has_condition ? move_to(at::kCPU, call.input(1)) : at::scalar_tensor(true, at::kBool)};
    for (size_t i = 0; i < states; ++i) carried_values.push_back(call.take(2 + i));
    std::vector<Values> scanned(outputs - states);
    int64_t trips = 0;
    // Without a condition input the standard would ignore the body's condition, but that is how onnxscript writes
    // break.
    for (; trips < limit && truth_of(carried_values[1]); ++trips) {
      Values results = in_iteration(call.context(), trips, [&] { return body.run(std::move(carried_values), call); });
      for (size_t i = 0; i < scanned.size(); ++i) {
        const Value& part = scanned[i].emplace_back(std::move(results[1 + states + i]));
        element_count({trips, kTensorOverhead + (part.is_tensor() ? static_cast<int64_t>(part.tensor().nbytes()) : 0)});
      }
      results.resize(1 + states);
      results.insert(results.begin(), int_scalar(trips + 1));
      carried_values = std::move(results);
    }
    const Values nothing =
        trips == 0 && !scanned.empty() ? body.stacks_of_nothing(carried_values, call, 1 + states, {}) : Values{};
    for (size_t i = 0; i < states; ++i) call.set(i, std::move(carried_values[2 + i]));
    for (size_t i = 0; i < scanned.size(); ++i)
      call.set(states + i, trips == 0 ? nothing[i] : concatenate(scanned[i], 0, true));
  };
}

void add_control_flow_ops(Registry& ops) {
  // A subgraph may hold a random operator, and places its own nodes.
  const auto add = [&](const std::string& name, int64_t since, auto definition) {
    ops.add(name, since, definition).depends_on(Dependence::kUnknown).runs_on(Placement::kAnywhere);
  };
  add("If", 1, if_kernel);
  add("Loop", 1, loop_kernel);
  add("Scan", 8, scan_8);
  add("Scan", 9, scan_kernel);
  add("SequenceMap", 17, sequence_map);
}

}  // namespace rushlight::ops
