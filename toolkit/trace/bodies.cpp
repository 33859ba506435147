// Lambdas as subgraphs and as functions.
#include <ATen/ATen.h>

#include <algorithm>

#include "rushlight/carrier.h"
#include "support/text.h"
#include "toolkit/trace/recording.h"

namespace rushlight::trace {
namespace {

using Inputs = std::vector<std::optional<Traced>>;

const std::string kFunctionDomain = "local";

std::optional<Value> value_of(const Traced& traced) {
  return traced.has_value() ? std::optional(traced.value()) : std::nullopt;
}

// Only what is known to run is computed: a body that never runs might fail.
bool is_positive(const std::optional<Traced>& given) {
  return !given || (given->has_value() && to_int(given->tensor()) > 0);
}

TracedList parameters_for(Recording& recording, const std::string& name,
                          std::span<const std::optional<Traced>> arguments) {
  TracedList parameters;
  for (const auto& argument : arguments)
    parameters.push_back(recording.parameter(name, argument->type(), value_of(*argument)));
  return parameters;
}

void append_results(TracedList& results, const Step& step, const TracedList& states) {
  require(step.states.size() == states.size(), "the body takes {} states, but gives {}", states.size(),
          step.states.size());
  for (size_t i = 0; i < states.size(); ++i) {
    const ElementType before = states[i].type().element;
    const ElementType after = step.states[i].type().element;
    require(before == after || before == ElementType::kUndefined || after == ElementType::kUndefined,
            "state {} enters the body as {} and leaves it as {}", i, name_of(before), name_of(after));
  }
  results.insert(results.end(), step.states.begin(), step.states.end());
  results.insert(results.end(), step.scanned.begin(), step.scanned.end());
}

// The types of a body's outputs from `first` on. Those from `first_stacked` on gain an axis.
std::vector<Type> result_types(const Graph& body, size_t first, size_t first_stacked) {
  std::vector<Type> types;
  for (size_t i = first; i < body.outputs.size(); ++i) {
    Type& type = types.emplace_back(body.outputs[i].type);
    if (i >= first_stacked && type.shape) type.shape->emplace_back();
  }
  return types;
}

Function as_function(Graph body) {
  Function function{.name = body.name, .domain = kFunctionDomain};
  for (const ValueInfo& input : body.inputs) function.inputs.push_back(input.name);
  for (const ValueInfo& output : body.outputs) function.outputs.push_back(output.name);
  for (Constant& constant : body.initializers)
    function.nodes.push_back(
        {"Constant", {}, {constant.name}, {{"value", {Constant{.value = std::move(constant.value)}}}}});
  std::ranges::move(body.nodes, std::back_inserter(function.nodes));
  return function;
}

}  // namespace

TracedList Tracer::loop(const Argument& trips, const Arguments& states,
                        const std::function<Step(const Traced&, const TracedList&)>& body, const Argument& condition) {
  Recording& recording = *recording_;
  // Without a condition input, a runtime that follows the standard's letter would ignore the body's.
  Inputs inputs{recording.materialize(trips, ElementType::kInt64),
                recording.materialize(condition, ElementType::kBool)};
  if (!inputs[1]) inputs[1] = recording.required(true);
  for (const Argument& state : states) inputs.emplace_back(recording.required(state));
  const auto scope = recording.nested("body", is_positive(inputs[0]) && is_positive(inputs[1]), false, [&] {
    const Traced iteration = recording.parameter("iteration", tensor_type(ElementType::kInt64, {}), int_scalar(0));
    const Traced going = recording.parameter("going", inputs[1]->type(), value_of(*inputs[1]));
    const TracedList before = parameters_for(recording, "state", std::span(inputs).subspan(2));
    const Step step = body(iteration, before);
    require(inputs[0] || step.keep_going, "a loop needs a trip count or a body that gives keep_going");
    TracedList results{step.keep_going.value_or(going)};
    require(results[0].type().element == ElementType::kBool, "keep_going must be a bool, not {}",
            describe(results[0].type()));
    append_results(results, step, before);
    return results;
  });
  const std::vector<Type> types = result_types(scope->graph, 1, 1 + states.size());
  return recording.add({.op_type = "Loop", .attributes = {{"body", {std::move(scope->graph)}}}}, inputs, types.size(),
                       &types, {scope.get()});
}

TracedList Tracer::scan(const Arguments& states, const Arguments& sequences,
                        const std::function<Step(const TracedList&, const TracedList&)>& body) {
  Recording& recording = *recording_;
  require(opset() >= 9 && !sequences.empty(), "a scan needs opset 9 or later, and a sequence");
  Inputs inputs;
  for (const Argument& state : states) inputs.emplace_back(recording.required(state));
  bool has_items = true;
  for (const Argument& sequence : sequences) {
    const Traced& whole = *inputs.emplace_back(recording.required(sequence));
    require(whole.rank() > 0, "'{}' has no axis to scan", whole.name());
    has_items &= whole.has_value() && whole.value().shape()[0] > 0;
  }
  const auto scope = recording.nested("body", has_items, false, [&] {
    const TracedList before = parameters_for(recording, "state", std::span(inputs).first(states.size()));
    TracedList items;
    for (const auto& whole : inputs | std::views::drop(states.size())) {
      Type type = whole->type();
      type.shape->pop_back();
      std::optional<Value> first;
      if (has_items) {
        const Carrier carrier(Carry::kBits, {&whole->value(), 1});
        first = carrier.decode(carrier.encode(whole->value())[0]);
      }
      items.push_back(recording.parameter("item", type, first));
    }
    const Step step = body(before, items);
    require(!step.keep_going, "a scan cannot end early");
    TracedList results;
    append_results(results, step, before);
    return results;
  });
  const std::vector<Type> types = result_types(scope->graph, 0, states.size());
  Attributes attributes{{"body", {std::move(scope->graph)}}, {"num_scan_inputs", {std::ssize(sequences)}}};
  return recording.add({.op_type = "Scan", .attributes = std::move(attributes)}, inputs, types.size(), &types,
                       {scope.get()});
}

TracedList Tracer::branch(const Traced& condition, const std::function<TracedList()>& if_true,
                          const std::function<TracedList()>& if_false) {
  Recording& recording = *recording_;
  recording.use(condition);
  require(condition.type().element == ElementType::kBool, "the condition must be a bool, not {}",
          describe(condition.type()));
  const auto first = recording.nested("then", is_positive(condition), false, if_true);
  const auto second = recording.nested("else", condition.has_value() && !is_positive(condition), false, if_false);
  std::vector<ValueInfo>& ones = first->graph.outputs;
  std::vector<ValueInfo>& others = second->graph.outputs;
  require(ones.size() == others.size(), "the branches give {} and {} values", ones.size(), others.size());
  std::vector<Type> types;
  for (size_t i = 0; i < ones.size(); ++i) {
    // The branch that was not computed may hold operators that inference does not know.
    if (ones[i].type.kind == Type::Kind::kUnknown) ones[i].type = others[i].type;
    if (others[i].type.kind == Type::Kind::kUnknown) others[i].type = ones[i].type;
    require(ones[i].type.element == others[i].type.element, "the branches give {} and {}", describe(ones[i].type),
            describe(others[i].type));
    if (describe(types.emplace_back(ones[i].type)) != describe(others[i].type)) types.back().shape.reset();
  }
  Attributes attributes{{"then_branch", {std::move(first->graph)}}, {"else_branch", {std::move(second->graph)}}};
  return recording.add({.op_type = "If", .attributes = std::move(attributes)}, {condition}, types.size(), &types,
                       {first.get(), second.get()});
}

std::function<TracedList(const Arguments&)> Tracer::function(const std::string& name, Body body) {
  struct Version {
    std::string name;
    std::vector<Type> types;
    std::shared_ptr<Scope> scope;
  };
  return [recording = recording_, name, body = std::move(body),
          versions = std::make_shared<std::map<std::string, Version>>()](const Arguments& arguments) -> TracedList {
    Inputs inputs;
    for (const Argument& argument : arguments) inputs.emplace_back(recording->required(argument));
    const std::string key =
        join(inputs, ",", [](const auto& input) { return describe(with_free_sizes(input->type())); });
    if (!versions->contains(key)) {
      const auto scope = recording->nested(recording->function_names.take(name), true, true,
                                           [&] { return body(parameters_for(*recording, "argument", inputs)); });
      (*versions)[key] = {scope->graph.name, result_types(scope->graph, 0, SIZE_MAX), scope};
      recording->version_of(kFunctionDomain);
      recording->functions.push_back(as_function(std::move(scope->graph)));
    }
    const Version& version = versions->at(key);
    return recording->add({.op_type = version.name, .domain = kFunctionDomain}, inputs, version.types.size(),
                          &version.types, {version.scope.get()});
  };
}

}  // namespace rushlight::trace
