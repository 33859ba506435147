// Recording one node: its inputs, its types and its values.
#include "toolkit/trace/recording.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "rushlight/carrier.h"
#include "rushlight/schema.h"
#include "rushlight/value_files.h"
#include "support/text.h"
#include "toolkit/randomness.h"

namespace rushlight::trace {
namespace {

using Inputs = std::vector<std::optional<Traced>>;

// Inference reads constants such as shapes and axes.
constexpr int64_t kInferredConstantSize = 128;

bool is_real_type(ElementType type) { return type != ElementType::kString && is_real(dtype_of(type)); }

// `natural` if the parameter allows it, and otherwise the commonest type that it allows.
ElementType allowed_type(const Schema::Parameter& parameter, ElementType natural) {
  for (const ElementType type : {natural, ElementType::kInt64, ElementType::kFloat, ElementType::kInt32,
                                 ElementType::kBool, ElementType::kUInt8}) {
    if (type == ElementType::kInt64 && is_real_type(natural)) continue;
    if (std::ranges::contains(parameter.allowed_types, text("tensor({})", name_of(type)))) return type;
  }
  return natural;
}

// Where inference knows less than the value shows, the value's element type and rank are taken.
Type completed(Type type, const Value& value) {
  const Type seen = with_free_sizes(Type::of(value));
  if (type.kind == Type::Kind::kUnknown) return seen;
  if (type.kind != Type::Kind::kTensor || seen.kind != Type::Kind::kTensor) return type;
  type.element = seen.element;
  if (!type.shape || type.shape->size() != seen.shape->size()) type.shape = seen.shape;
  return type;
}

}  // namespace

std::string UniqueNames::take(const std::string& wanted) {
  std::string name = wanted;
  while (!taken_.insert(name).second) name = text("{}_{}", wanted, ++suffixes_[wanted]);
  return name;
}

Type with_free_sizes(Type type) {
  if (type.shape) type.shape->assign(type.shape->size(), {});
  if (type.kind == Type::Kind::kSequence && !type.inner.empty()) type.inner[0].shape.reset();
  return type;
}

Recording::Recording(const TracerOptions& given) : options(given), opsets{{"", given.opset}} {
  require(given.opset >= 7 && given.opset <= newest_opset(""), "the opset must be from 7 to {}", *newest_opset(""));
  root->computes = given.compute;
  values.take("");
}

int64_t Recording::version_of(const std::string& domain) {
  // Later versions of ai.onnx.ml retire operators that converters still write.
  return opsets.try_emplace(domain, domain == "ai.onnx.ml" ? 3 : 1).first->second;
}

void Recording::use(const Traced& value) {
  const Entry& entry = *value.entry_;
  require(entry.recording.get() == this, "'{}' belongs to another tracer", entry.name);
  const std::shared_ptr<Scope> home = entry.scope.lock();
  for (Scope* scope = current.get(); scope != home.get(); scope = scope->outer.get()) {
    require(scope->outer != nullptr, "'{}' was made inside a body, and exists only there; return it from that body",
            entry.name);
    require(!scope->is_function, "a function cannot read '{}' from outside; pass it as an argument", entry.name);
    scope->captured.emplace(entry.name, entry.value);
    scope->draws_numbers |= entry.is_random;
  }
}

Traced Recording::define(const std::string& name, Type type, std::optional<Value> value, bool is_random) {
  // Inference numbers its unknown sizes anew for each node, so equal symbols would mean nothing.
  for (size_t i = 0; type.shape && i < type.shape->size(); ++i) {
    if (std::string& symbol = (*type.shape)[i].symbol; symbol.starts_with("unk__")) symbol.clear();
  }
  if (value) type = completed(std::move(type), *value);
  return Traced(
      std::make_shared<Entry>(shared_from_this(), current, name, std::move(type), std::move(value), false, is_random));
}

std::optional<Traced> Recording::materialize(const Argument& argument, ElementType type, const std::string& name) {
  if (argument.entry_) {
    use(Traced(argument.entry_));
    return Traced(argument.entry_);
  }
  Value value = argument.constant_;
  if (value.is_none()) return std::nullopt;
  require(value.element_type() != ElementType::kUndefined, "a constant must be a tensor, not {}", describe(value));
  if (type == ElementType::kUndefined) type = argument.is_number_ ? ElementType::kFloat : value.element_type();
  require(value.is_strings() == (type == ElementType::kString), "{} cannot stand for {}", describe(value),
          name_of(type));
  if (value.is_tensor()) {
    const Value converted = convert_exactly(value.tensor().detach().cpu(), type);
    const Carrier carrier(Carry::kBits, {&converted, 1});
    value = carrier.decode(carrier.encode(converted).clone());  // The caller may change its tensor later.
  }
  const Constant& added = current->graph.initializers.emplace_back(values.take(name), value);
  return Traced(std::make_shared<Entry>(shared_from_this(), current, added.name, Type::of(value), value, true));
}

Traced Recording::required(const Argument& argument) {
  const std::optional<Traced> value = materialize(argument);
  require(value.has_value(), "this argument cannot be omitted");
  return *value;
}

Inputs Recording::materialize(const Node& node, const Arguments& arguments) {
  const Schema* schema = find_schema(node);
  const auto parameter_at = [&](size_t index) { return schema ? schema->input(index) : nullptr; };
  // Traced values settle a type variable first, then tensors, then fractions, then integers.
  std::map<std::string, std::pair<int, ElementType>> settled;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = arguments[i];
    const Schema::Parameter* parameter = parameter_at(i);
    ElementType type = argument.entry_ ? argument.entry_->type.element : argument.constant_.element_type();
    if (!parameter || !parameter->homogeneous || type == ElementType::kUndefined) continue;
    if (!argument.entry_) type = allowed_type(*parameter, argument.is_number_ ? ElementType::kFloat : type);
    const int rank = argument.entry_ ? 4 : argument.is_number_ ? 2 : argument.constant_.shape().empty() ? 1 : 3;
    auto& best = settled[parameter->type_variable];
    if (rank > best.first) best = {rank, type};
  }
  Inputs inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Schema::Parameter* parameter = parameter_at(i);
    require(parameter || !schema, "it takes at most {} inputs", i);
    inputs.push_back(
        materialize(arguments[i], parameter ? settled[parameter->type_variable].second : ElementType::kUndefined));
    const ElementType type = inputs.back() ? inputs.back()->type().element : ElementType::kUndefined;
    if (!parameter || !parameter->homogeneous || type == ElementType::kUndefined ||
        inputs.back()->type().kind != Type::Kind::kTensor)
      continue;
    const ElementType wanted = settled[parameter->type_variable].second;
    require(type == wanted, "input '{}' is {}, but must be {} like the others; convert it with to()", parameter->name,
            name_of(type), name_of(wanted));
    require(std::ranges::contains(parameter->allowed_types, text("tensor({})", name_of(type))),
            "input '{}' cannot be {} at opset {}", parameter->name, name_of(type), node.opset);
  }
  for (size_t i = 0; schema && i < schema->inputs.size(); ++i)
    require(schema->inputs[i].optional || (i < inputs.size() && inputs[i]), "input '{}' is required",
            schema->inputs[i].name);
  return inputs;
}

Outputs Recording::add(Node node, const Inputs& inputs, size_t count, const std::vector<Type>* types,
                       const std::vector<const Scope*>& bodies) {
  node.name = nodes.take(node.op_type);
  std::map<std::string, std::optional<Value>> read;
  Graph alone;
  std::vector<Type> input_types;
  bool is_random = draws_numbers(node);
  for (const std::optional<Traced>& input : inputs) {
    node.inputs.push_back(input ? input->name() : "");
    if (!input || !read.emplace(input->name(), input->entry_->value).second) continue;
    is_random |= input->entry_->is_random;
    if (input->entry_->is_constant && element_count(input->value().shape()) <= kInferredConstantSize) {
      alone.initializers.push_back({input->name(), input->value()});
    } else {
      alone.inputs.push_back({input->name()});
      input_types.push_back(input->type());
    }
  }
  for (const Scope* body : bodies) {
    read.insert(body->captured.begin(), body->captured.end());
    is_random |= body->draws_numbers;
  }
  for (size_t i = 0; i < count; ++i) alone.outputs.push_back({node.outputs.emplace_back(values.take(node.op_type))});
  alone.nodes = {node};
  const std::vector<Type> inferred = types ? *types : infer_output_types(alone, input_types);

  std::vector<Value> results;
  if (current->computes && std::ranges::all_of(read, [](const auto& entry) { return entry.second.has_value(); })) {
    Model model{.graph = {.outputs = std::move(alone.outputs), .nodes = std::move(alone.nodes)}, .opsets = opsets};
    if (types) model.functions = functions;
    Feeds feeds;
    for (auto& [name, value] : read)
      model.graph.inputs.push_back({feeds.emplace(name, std::move(*value)).first->first});
    results = Session(std::move(model), {.plan = PlanKind::kPlain, .registry = options.registry}).run(feeds);
  }
  Outputs added;
  current->draws_numbers |= is_random;
  for (size_t i = 0; i < count; ++i) {
    added.push_back(
        define(node.outputs[i], inferred[i], results.empty() ? std::nullopt : std::optional(results[i]), is_random));
    if (options.verify && current == root && !results.empty() && !is_random)
      eager.emplace_back(node.label(), Constant{node.outputs[i], results[i]});
  }
  current->graph.nodes.push_back(std::move(node));
  return added;
}

Traced Recording::parameter(const std::string& name, const Type& type, std::optional<Value> value) {
  const Traced input =
      define(values.take(name), with_free_sizes(type), current->computes ? std::move(value) : std::nullopt);
  current->graph.inputs.push_back({input.name(), input.type()});
  return input;
}

std::shared_ptr<Scope> Recording::nested(const std::string& name, bool computes, bool is_function,
                                         const std::function<TracedList()>& body) {
  const auto scope = std::make_shared<Scope>(current, computes && current->computes, is_function, Graph{.name = name});
  current = scope;
  const auto leave = c10::make_scope_exit([&] { current = scope->outer; });
  // Other runtimes want each output to come from a node of its own.
  for (const Traced& result : body()) {
    use(result);
    const std::vector types{result.type()};
    const Traced copy = add({.op_type = "Identity", .opset = options.opset}, {result}, 1, &types);
    scope->graph.outputs.push_back({copy.name(), with_free_sizes(copy.type())});
  }
  return scope;
}

}  // namespace rushlight::trace
