#include "ops/microsoft/expansion.h"

#include <algorithm>

#include "rushlight/plan.h"
#include "rushlight/schema.h"

namespace rushlight::ops::microsoft {
namespace {

constexpr int64_t kOpset = 24;

bool is_half(ElementType type) { return type == ElementType::kFloat16 || type == ElementType::kBFloat16; }

Kernel expanded_kernel(const Node& node, const Target& target, void (*expand)(Expansion&)) {
  // The inputs get names of their own, so that no name of the model can meet one of the expansion's.
  Node renamed = node;
  renamed.name.clear();  // A message names the whole node before it names the step.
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
  const Kernel steps = [plan = Plan(std::move(graph), target)](Call& call) {
    std::vector<Value> inputs;
    for (size_t i = 0; i < call.input_count(); ++i) inputs.push_back(call.input(i));
    std::vector<Value> outputs = plan.run(std::move(inputs), call.context());
    for (size_t i = 0; i < outputs.size(); ++i) call.set(i, std::move(outputs[i]));
  };
  return in_float(steps, node.op_type.starts_with("Skip") ? Positions{1, 2} : Positions{});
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
      {1, {"Gelu", "Inverse", "MurmurHash3", "NhwcMaxPool", "QuickGelu", "Tokenizer"}},
      {2, {"BiasGelu", "CDist", "FastGelu", "FusedMatMul", "GridSample", "TransposeMatMul", "Trilu"}},
      {3, {"DequantizeLinear", "FusedGemm", "GatedAdd", "GatedRMSNorm", "MatMulBnb4", "QuantizeLinear"}},
      {4,
       {"CausalConvWithState", "FusedConv", "GatherBlockQuantized", "LinearAttentionGate", "MRotaryEmbedding",
        "RotaryEmbedding", "SkipSimplifiedLayerNormalization"}},
      {5,
       {"DynamicQuantizeMatMul", "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu",
        "QLinearReduceMean", "QLinearSigmoid", "QLinearSoftmax", "SkipLayerNormalization"}},
      {6, {"Attention", "LinearAttention", "MatMulNBits"}},
      {7, {"MatMulIntegerToFloat"}},
      {8, {"MoE", "MultiHeadAttention", "QLinearAdd", "QLinearMul"}},
      {9, {"EmbedLayerNormalization", "QAttention", "QGemm", "QLinearConv", "QLinearWhere"}},
      {11, {"SparseAttention"}},
      {12, {"DynamicQuantizeLSTM", "GroupQueryAttention"}},
      {15, {"QMoE"}},
      {18, {"QEmbedLayerNormalization"}},
  };
  for (const auto& [count, operators] : kByCount) {
    if (!std::ranges::contains(operators, node.op_type)) continue;
    for (size_t i = count; i < node.inputs.size(); ++i) require(!node.has_input(i), "input {} is not supported", i);
  }
}

Kernel in_float(Kernel kernel, Positions statistics) {
  const Positions host_inputs = kernel.host_inputs();
  return Kernel([kernel = std::move(kernel), statistics](Call& call) {
           size_t first = 0;
           while (first < call.input_count() && !is_half(call.input(first).element_type())) ++first;
           if (first == call.input_count()) {
             kernel(call);
             return;
           }
           std::vector<Value> inputs;
           for (size_t i = 0; i < call.input_count(); ++i) {
             const Value& input = call.input(i);
             inputs.push_back(is_half(input.element_type()) ? input.tensor().to(at::kFloat) : input);
           }
           const at::ScalarType dtype = call.input(first).tensor().scalar_type();
           const bool has_float_data = call.input(0).element_type() == ElementType::kFloat;
           const std::vector<Value> outputs =
               run_kernel(kernel, std::move(inputs), call.output_count(), call.context());
           for (size_t i = 0; i < outputs.size(); ++i) {
             const bool narrows =
                 outputs[i].element_type() == ElementType::kFloat && !statistics.has(i) && !has_float_data;
             call.set(i, narrows ? outputs[i].tensor().to(dtype) : outputs[i]);
           }
         })
      .reading_on_host(host_inputs);
}

void add_expanded(Registry& ops, const std::string& name, void (*expand)(Expansion&)) {
  ops.add(kDomain + name, 1,
          [expand](const Node& node, const Target& target) { return expanded_kernel(node, target, expand); });
  ops.add(Rule{"expand_" + name,
               Stage::kSimplify,
               {kDomain + name},
               [expand](const Node& node, const GraphView& graph) -> std::optional<Patch> {
                 check_input_count(node);
                 require(node.has_output(0) && node.captures == 0, "it needs an output, and cannot hold a graph");
                 // Only the CPU's fast plan keeps halves in float between the steps, and only those that it knows of.
                 const auto may_round = [&](const std::string& input) {
                   const ElementType type = graph.element_type(input);
                   return is_half(type) && (!graph.target().device.is_cpu() ||
                                            graph.element_type(node.inputs[0]) == ElementType::kUndefined);
                 };
                 if (std::ranges::any_of(node.inputs, may_round)) return std::nullopt;
                 Expansion expansion(node, [&] { return graph.fresh_name(node.outputs[0]); });
                 expand(expansion);
                 return std::optional(std::move(expansion.patch));
               }});
}

}  // namespace rushlight::ops::microsoft
