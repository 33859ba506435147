#include "runtime/exec/function_body.h"

#include "runtime/graph/prepare.h"
#include "runtime/graph/rewrite_driver.h"
#include "rushlight/plan.h"
#include "rushlight/schema.h"
#include "rushlight/shape_cache.h"
#include "support/text.h"

namespace rushlight {
namespace {

Plan compile_body(Node node, const Call& call, const Target& target) {
  Model model;
  std::vector<Type> types;
  const Names names = node.inputs;
  make_captures_implicit(node);
  for (size_t i = 0; i < names.size(); ++i) {
    // One value may fill several inputs, so each gets a name of its own. Subgraphs know theirs already.
    const bool is_capture = i >= node.inputs.size();
    const std::string name = is_capture ? names[i] : text("input {}", i);
    const Type type = call.input(i).is_none() ? Type{} : Type::of(call.input(i));
    model.graph.inputs.push_back({name, type});
    if (is_capture) continue;
    types.push_back(type);
    if (node.has_input(i)) node.inputs[i] = name;
  }
  for (const std::string& output : node.outputs) {
    if (!output.empty()) model.graph.outputs.push_back({output});
  }
  Function& function = model.functions.emplace_back(schema_function(node, types));
  function.domain = node.domain = "schema";
  function.name = node.op_type;
  // A body may take in the nodes of a subgraph, and then reads what that captured.
  const auto captured = names | std::views::drop(node.inputs.size());
  node.inputs.resize(function.inputs.size());
  for (Names* inputs : {&node.inputs, &function.inputs})
    inputs->insert(inputs->end(), captured.begin(), captured.end());
  model.graph.nodes.push_back(std::move(node));
  Graph graph = prepare(std::move(model));
  if (target.plan == PlanKind::kFast) optimize(graph, target);
  return {std::move(graph), target};
}

size_t bytes_of(const Plan& plan) {
  constexpr size_t kBytesOfAStep = 4096;  // An estimate, for a node with its attributes and its kernel.
  return plan.nodes().size() * kBytesOfAStep;
}

}  // namespace

// A body may depend on the types and shapes of the inputs, so it is built when they are known.
Kernel function_body_kernel(const Node& node, const Target& target) {
  return [node, target, plans = std::make_shared<ShapeCache<Plan>>()](Call& call) {
    ShapeKey key;
    std::vector<Value> inputs;
    for (size_t i = 0; i < call.input_count(); ++i) key.add(inputs.emplace_back(call.input(i)));
    const auto plan = plans->get(key, [&] { return compile_body(node, call, target); }, bytes_of);
    std::vector<Value> results = plan->run(std::move(inputs), call.context());
    auto result = results.begin();
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.has_output(i)) call.set(i, std::move(*result++));
    }
  };
}

}  // namespace rushlight
