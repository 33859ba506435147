// Inputs, operators and outputs, and the model that they make.
#include <ATen/ATen.h>

#include <algorithm>

#include "rushlight/cases.h"
#include "rushlight/schema.h"
#include "support/text.h"
#include "toolkit/trace/recording.h"

namespace rushlight::trace {
namespace {

using Inputs = std::vector<std::optional<Traced>>;

size_t output_count(const Node& node, const Inputs& inputs) {
  if (node.is("Split")) {
    if (const auto* count = node.find_attr<int64_t>("num_outputs")) return static_cast<size_t>(element_count({*count}));
    if (const auto* sizes = node.find_attr<Ints>("split")) return sizes->size();
    const bool has_sizes = inputs.size() > 1 && inputs[1] && inputs[1]->type().shape && inputs[1]->rank() == 1;
    const std::optional<int64_t> count = has_sizes ? inputs[1]->type().shape->at(0).size : std::nullopt;
    require(count.has_value(), "it needs the sizes, num_outputs or a count of outputs");
    return static_cast<size_t>(*count);
  }
  const Schema* schema = find_schema(node);
  if (!schema) return 1;
  const auto required = static_cast<size_t>(std::ranges::count(schema->outputs, false, &Schema::Parameter::optional));
  return required > 0 ? required : schema->outputs.size();
}

// The oldest IR version that has what the opset needs, which the most runtimes read.
// The IR version that came out with an opset has all of its element types.
int64_t ir_version_for(int64_t opset) {
  if (opset >= 28) return 14;
  if (opset >= 25) return 13;
  if (opset == 24) return 12;
  return opset == 23 ? 11 : 10;
}

void prune_with_subgraphs(Graph& graph) {
  for (Node& node : graph.nodes) {
    const size_t own = node.inputs.size();
    Names inner;
    for (Graph* subgraph : node.subgraphs())
      for_each_name(*subgraph, [&](const std::string& name) { inner.push_back(name); });
    node.inputs.insert(node.inputs.end(), inner.begin(), inner.end());
    node.captures = node.inputs.size() - own;
  }
  prune(graph);
  for (Node& node : graph.nodes) node.inputs.resize(node.inputs.size() - std::exchange(node.captures, 0));
}

// An output takes over the name of its value where it can, and any other value of that name gives way.
void name_outputs(Graph& graph, const Recording& recording) {
  UniqueNames names = recording.values;
  std::unordered_set<std::string> computed;
  for (const Node& node : graph.nodes) computed.insert(node.outputs.begin(), node.outputs.end());
  std::unordered_map<std::string, std::string> renames;
  for (const auto& [name, value] : recording.outputs) names.take(name);
  for (const auto& [name, value] : recording.outputs) renames[name] = names.take(name);
  std::vector<Node> copies;
  for (const auto& [name, value] : recording.outputs) {
    if (computed.erase(value.name) > 0) {
      renames[value.name] = name;
    } else {
      copies.push_back({"Identity", {value.name}, {name}});
    }
  }
  const auto rename = [&](std::string& name) {
    if (const auto found = renames.find(name); found != renames.end()) name = found->second;
  };
  for_each_name(graph, rename);
  for (Node& copy : copies) rename(graph.nodes.emplace_back(std::move(copy)).inputs[0]);
  for (const auto& [name, value] : recording.outputs) graph.outputs.push_back({name, value.type});
}

void verify(Model model, const Recording& recording) {
  require(recording.examples.size() == model.graph.inputs.size(), "verifying needs a value for each input");
  if (recording.eager.empty()) return;
  SessionOptions options{.plan = PlanKind::kPlain, .registry = recording.options.registry};
  for (const auto& [step, value] : recording.eager) options.outputs.push_back(value.name);
  const std::vector<Value> replayed = Session(std::move(model), options).run(recording.examples);
  for (size_t i = 0; i < replayed.size(); ++i) {
    const auto& [step, eager] = recording.eager[i];
    if (const auto difference = find_difference(replayed[i], eager.value, {1e-4, 1e-6}))
      fail("the replay first differs from the trace at {}, value '{}': {}", step, eager.name, *difference);
  }
}

}  // namespace

Tracer::Tracer(const TracerOptions& options) : recording_(std::make_shared<Recording>(options)) {}

int64_t Tracer::opset() const { return recording_->options.opset; }

Traced Tracer::input(const std::string& name, Type type) {
  require(recording_->current == recording_->root, "input '{}' must be made outside any body", name);
  require(!recording_->values.contains(name), "the name '{}' is taken", name);
  recording_->root->graph.inputs.push_back({recording_->values.take(name), type});
  return recording_->define(name, std::move(type), std::nullopt);
}

Traced Tracer::input(const std::string& name, const Value& example, std::optional<Type> declared) {
  if (declared) in_context([&] { return text("input '{}'", name); }, [&] { check_type(example, *declared); });
  const Type type = input(name, declared.value_or(with_free_sizes(Type::of(example)))).type();
  if (recording_->options.verify) recording_->examples[name] = example;
  return recording_->define(name, type, example);
}

Traced Tracer::constant(const Argument& value, const std::string& name) {
  if (const std::optional<Traced> traced = value.traced()) return *traced;
  const std::optional<Traced> made = recording_->materialize(value, ElementType::kUndefined, name);
  require(made.has_value(), "a constant needs a value");
  return *made;
}

void Tracer::output(const std::string& name, const Traced& value) {
  require(recording_->current == recording_->root, "output '{}' must be named outside any body", name);
  recording_->use(value);
  const bool is_taken =
      name.empty() || std::ranges::contains(recording_->root->graph.inputs, name, &ValueInfo::name) ||
      std::ranges::any_of(recording_->outputs, [&](const auto& output) { return output.first == name; });
  require(!is_taken, "the name '{}' is taken", name);
  recording_->outputs.emplace_back(name, ValueInfo{value.name(), value.type()});
}

void Tracer::import(const std::string& domain, int64_t version) {
  const int64_t used = recording_->opsets.emplace(domain, version).first->second;
  require(used == version, "domain '{}' is already at version {}", domain, used);
}

Outputs Tracer::op(const std::string& name, const Arguments& arguments, const Settings& settings, size_t count) {
  const size_t colon = name.rfind(':');
  Node node{.op_type = name.substr(colon + 1), .domain = colon == std::string::npos ? "" : name.substr(0, colon)};
  Inputs inputs;
  in_context([&] { return name; },
             [&] {
               node.opset = recording_->version_of(node.domain);
               require(recording_->options.registry->find(node) != nullptr, "there is no such operator at opset {}",
                       node.opset);
               node.attributes = attributes_for(node, settings);
               inputs = recording_->materialize(node, arguments);
               if (count == 0) count = output_count(node, inputs);
             });
  return recording_->add(std::move(node), inputs, count);
}

Model Tracer::model() const {
  const Recording& recording = *recording_;
  require(recording.current == recording.root, "a body is still being traced");
  require(!recording.outputs.empty(), "the graph has no output yet");
  Model model{recording.root->graph, recording.functions, recording.opsets, ir_version_for(opset()), "rushlight"};
  model.graph.name = "traced";
  for (Function& function : model.functions) function.opsets = recording.opsets;
  if (recording.options.verify) verify(model, recording);
  name_outputs(model.graph, recording);
  prune_with_subgraphs(model.graph);
  return model;
}

Type tensor_type(ElementType element, const Ints& sizes) {
  Type type = Type::tensor(element, sizes);
  for (Dimension& dimension : *type.shape) {
    if (dimension.size < 0) dimension.size.reset();
  }
  return type;
}

Model op_model(const std::string& op, const std::vector<Value>& examples, const Settings& settings, size_t outputs,
               const TracerOptions& options) {
  Tracer tracer(options);
  Arguments arguments;
  for (const Value& example : examples)
    arguments.push_back(example.is_none() ? Argument(std::nullopt)
                                          : tracer.input(text("input_{}", arguments.size()), example));
  for (size_t i = 0; const Traced& result : tracer.op(op, arguments, settings, outputs))
    tracer.output(text("output_{}", i++), result);
  return tracer.model();
}

}  // namespace rushlight::trace
