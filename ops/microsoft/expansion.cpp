#include "ops/microsoft/expansion.h"

#include "rushlight/plan.h"
#include "rushlight/schema.h"

namespace rushlight::ops::microsoft {
namespace {

constexpr int64_t kOpset = 24;

Kernel expanded_kernel(const Node& node, const Target& target, void (*expand)(Expansion&)) {
  // The inputs get names of their own, so that no name of the model can meet one of the expansion's.
  Node renamed = node;
  Graph graph;
  for (size_t i = 0; i < node.inputs.size(); ++i)
    graph.inputs.push_back({renamed.inputs[i] = node.has_input(i) ? text("input {}", i) : ""});
  for (size_t i = 0; i < node.outputs.size(); ++i)
    graph.outputs.push_back({renamed.outputs[i] = node.has_output(i) ? text("output {}", i) : ""});
  check_input_count(node);
  Expansion expansion(renamed, [count = 0]() mutable { return text("step {}", count++); });
  expand(expansion);
  graph.nodes = std::move(expansion.patch.nodes);
  graph.initializers = std::move(expansion.patch.constants);
  return [plan = Plan(std::move(graph), target)](Call& call) {
    std::vector<Value> inputs;
    for (size_t i = 0; i < call.input_count(); ++i) inputs.push_back(call.input(i));
    std::vector<Value> outputs = plan.run(std::move(inputs), call.context());
    for (size_t i = 0; i < outputs.size(); ++i) call.set(i, std::move(outputs[i]));
  };
}

}  // namespace

Names Expansion::apply(const std::string& op, Names inputs, Attributes attributes, size_t outputs) {
  const size_t colon = op.find(':');
  Node added{.op_type = op.substr(colon + 1),
             .inputs = std::move(inputs),
             .attributes = std::move(attributes),
             .name = node.name,
             .opset = kOpset};
  if (colon != std::string::npos) std::tie(added.domain, added.opset) = std::pair(op.substr(0, colon), 1);
  for (size_t i = 0; i < outputs; ++i) added.outputs.push_back(fresh_name_());
  apply_schema(added);
  return patch.nodes.emplace_back(std::move(added)).outputs;
}

std::string Expansion::constant(Value value) {
  return patch.constants.emplace_back(fresh_name_(), std::move(value)).name;
}

Attributes Expansion::attributes(std::initializer_list<std::string> keys) const {
  Attributes found;
  for (const std::string& key : keys) {
    if (node.attributes.contains(key)) found[key] = node.attributes.at(key);
  }
  return found;
}

void Expansion::output(size_t index, const std::string& value) {
  if (!node.has_output(index)) return;
  apply("Identity", {value}, {}, 0);
  patch.nodes.back().outputs = {node.outputs[index]};
}

void check_input_count(const Node& node) {
  static const std::map<size_t, Names> kByCount{
      {1, {"Gelu", "NhwcMaxPool", "QuickGelu", "Tokenizer"}},
      {2, {"BiasGelu", "FastGelu", "FusedMatMul", "TransposeMatMul"}},
      {3, {"DequantizeLinear", "FusedGemm", "MatMulBnb4", "QuantizeLinear"}},
      {4, {"FusedConv", "GatherBlockQuantized", "RotaryEmbedding", "SkipSimplifiedLayerNormalization"}},
      {5,
       {"DynamicQuantizeMatMul", "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu",
        "QLinearReduceMean", "QLinearSigmoid", "QLinearSoftmax", "SkipLayerNormalization"}},
      {6, {"Attention", "MatMulNBits"}},
      {7, {"MatMulIntegerToFloat"}},
      {8, {"MultiHeadAttention", "QLinearAdd", "QLinearMul"}},
      {9, {"EmbedLayerNormalization", "QAttention", "QGemm", "QLinearConv", "QLinearWhere"}},
      {12, {"DynamicQuantizeLSTM", "GroupQueryAttention"}},
      {18, {"QEmbedLayerNormalization"}},
  };
  for (const auto& [count, operators] : kByCount) {
    if (std::ranges::count(operators, node.op_type) == 0) continue;
    for (size_t i = count; i < node.inputs.size(); ++i) require(!node.has_input(i), "input {} is not supported", i);
  }
}

void add_expanded(Registry& ops, const std::string& name, void (*expand)(Expansion&)) {
  ops.add(kDomain + name, 1,
          [expand](const Node& node, const Target& target) { return expanded_kernel(node, target, expand); });
  ops.add(
      Rule{"expand_" + name, Stage::kSimplify, {kDomain + name}, [expand](const Node& node, const GraphView& graph) {
             check_input_count(node);
             require(node.has_output(0) && node.captures == 0, "it needs an output, and cannot hold a graph");
             Expansion expansion(node, [&] { return graph.fresh_name(node.outputs[0]); });
             expand(expansion);
             return std::optional(std::move(expansion.patch));
           }});
}

}  // namespace rushlight::ops::microsoft
