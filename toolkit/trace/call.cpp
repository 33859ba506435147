// Inlining an existing model.
#include <algorithm>

#include "rushlight/schema.h"
#include "support/text.h"
#include "toolkit/randomness.h"
#include "toolkit/trace/recording.h"

namespace rushlight::trace {
namespace {

// Smaller constants stay beside their nodes, where other runtimes' inference finds them.
constexpr int64_t kSharedFrom = 128;

void adopt_nodes(Graph& graph, Recording& recording) {
  for (Node& node : graph.nodes) {
    if (!node.name.empty()) node.name = recording.nodes.take(node.name);
    for (Graph* inner : node.subgraphs()) adopt_nodes(*inner, recording);
    if (node.domain.empty()) continue;
    const int64_t version = recording.version_of(node.domain);
    require(node.opset == 0 || find_schema(node) == find_schema(node.domain, node.op_type, version),
            "{} needs version {} of '{}', but the graph has version {}", node.label(), node.opset, node.domain,
            version);
  }
}

// The model's graph, without functions and at the recording's opset.
Graph reconciled(const Model& model, Recording& recording) {
  Opsets opsets = model.opsets;
  for (const Function& function : model.functions) opsets.insert(function.opsets.begin(), function.opsets.end());
  for (const auto& [domain, version] : opsets) recording.opsets.emplace(domain, version);
  Graph graph = convert_opset(inline_functions(model), opsets, recording.options.opset);
  for (const SparseConstant& sparse : std::exchange(graph.sparse_initializers, {}))
    graph.initializers.push_back({sparse.values.name, sparse.dense()});
  std::unordered_set<std::string> initialized;
  for (const Constant& initializer : graph.initializers) initialized.insert(initializer.name);
  std::erase_if(graph.inputs, [&](const ValueInfo& input) { return initialized.contains(input.name); });
  // The converter forgets which version each node came from.
  Model converted{std::move(graph), {}, opsets};
  return inline_functions(std::move(converted));
}

bool is_in_function(const Scope* scope) { return scope && (scope->is_function || is_in_function(scope->outer.get())); }

std::string add_weight(const Constant& weight, Recording& recording) {
  const bool is_shared = weight.value.is_tensor() && weight.value.tensor().numel() >= kSharedFrom &&
                         !is_in_function(recording.current.get());
  if (!is_shared)
    return recording.current->graph.initializers.emplace_back(recording.values.take(weight.name), weight.value).name;
  std::string& name = recording.weights[weight.value.tensor().unsafeGetTensorImpl()];
  if (name.empty())
    name = recording.root->graph.initializers.emplace_back(recording.values.take(weight.name), weight.value).name;
  for (Scope* scope = recording.current.get(); scope->outer; scope = scope->outer.get())
    scope->captured.emplace(name, weight.value);
  return name;
}

}  // namespace

TracedList Tracer::call(const Model& model, const Arguments& arguments) {
  Recording& recording = *recording_;
  Graph graph = reconciled(model, recording);
  require(arguments.size() == graph.inputs.size(), "the model takes {} inputs ({}), not {}", graph.inputs.size(),
          join(graph.inputs, ", ", [](const ValueInfo& input) { return input.name; }), arguments.size());
  std::unordered_map<std::string, std::string> renames{{"", ""}};
  Feeds feeds;
  bool is_random = std::ranges::any_of(graph.nodes, draws_numbers);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const ValueInfo& input = graph.inputs[i];
    const ElementType wanted = input.type.kind == Type::Kind::kTensor ? input.type.element : ElementType::kUndefined;
    const std::optional<Traced> given = recording.materialize(arguments[i], wanted);
    require(given.has_value(), "the model's input '{}' cannot be omitted", input.name);
    const ElementType type = given->type().element;
    require(wanted == type || wanted == ElementType::kUndefined || type == ElementType::kUndefined,
            "the model's input '{}' is {}, not {}", input.name, describe(input.type), describe(given->type()));
    renames[input.name] = given->name();
    is_random |= given->entry_->is_random;
    if (given->has_value()) feeds[input.name] = given->value();
  }
  std::vector<Value> results;
  if (recording.current->computes && feeds.size() == arguments.size())
    results = Session(model, {.plan = PlanKind::kPlain, .registry = recording.options.registry}).run(feeds);

  adopt_nodes(graph, recording);
  for (const Constant& weight : std::exchange(graph.initializers, {}))
    renames[weight.name] = add_weight(weight, recording);
  graph.value_info.clear();
  for_each_name(graph, [&](std::string& name) {
    const auto [entry, is_new] = renames.try_emplace(name);
    if (is_new) entry->second = recording.values.take(name);
    name = entry->second;
  });
  std::ranges::move(graph.nodes, std::back_inserter(recording.current->graph.nodes));
  recording.current->draws_numbers |= is_random;
  TracedList outputs;
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const std::string& name = graph.outputs[i].name;
    // Files often declare the sizes of the sample that they were exported with.
    const Type type = with_free_sizes(model.graph.outputs[i].type);
    outputs.push_back(
        recording.define(name, type, results.empty() ? std::nullopt : std::optional(results[i]), is_random));
    if (recording.options.verify && recording.current == recording.root && !results.empty() && !is_random)
      recording.eager.emplace_back(text("the call of '{}'", model.graph.name), Constant{name, results[i]});
  }
  return outputs;
}

}  // namespace rushlight::trace
