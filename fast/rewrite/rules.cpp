#include "fast/rewrite/rules.h"

#include <unordered_set>

namespace rushlight::fast {
namespace {

void add_rule_for(bool (*serves)(const Target&), Registry& ops, Rule rule) {
  rule.propose = [serves, propose = std::move(rule.propose)](const Node& node, const GraphView& graph) {
    return serves(graph.target()) ? propose(node, graph) : std::nullopt;
  };
  ops.add(std::move(rule));
}

}  // namespace

void add_float_rule(Registry& ops, Rule rule) { add_rule_for(keeps_types, ops, std::move(rule)); }
void add_cpu_rule(Registry& ops, Rule rule) { add_rule_for(has_fused_kernels, ops, std::move(rule)); }

Node fused_node(const std::string& op_type, const Node& replaced, Names inputs, std::any details) {
  return {.op_type = op_type,
          .inputs = std::move(inputs),
          .outputs = replaced.outputs,
          .name = replaced.name,
          .domain = kDomain,
          .opset = 1,
          .details = std::move(details)};
}

Node with_layer(Node node, Layer layer) {
  const Epilogue& epilogue = layer.epilogue;
  Names steps;
  if (epilogue.bias.defined()) steps.emplace_back("bias");
  if (epilogue.has_residual) steps.emplace_back("residual");
  if (epilogue.activation) steps.emplace_back(epilogue.activation->function->name);
  if (layer.integers && layer.integers->gives == simd::Output::kBytes) steps.emplace_back("Quantize");
  node.attributes["epilogue"] = {std::move(steps)};
  node.attributes["weights"] = {Type::of(layer.weights)};
  node.details = std::move(layer);
  return node;
}

Patch continued(const GraphView& graph, const std::string& value, const Node& last, Layer layer) {
  Patch patch = Patch::replace_with(with_layer(*graph.producer(value), std::move(layer)));
  patch.nodes[0].outputs = {last.outputs[0]};
  return patch;
}

int64_t least_rank(const Layer& layer, const GraphView& graph, const std::string& value) {
  if (layer.as<Conv>()) return layer.weights.dim();
  if (layer.as<Linear>() && layer.as<Linear>()->rank) return *layer.as<Linear>()->rank;
  return graph.shape(value).rank().value_or(1);
}

Tensor per_channel(const Tensor* constant, const Layer& layer, const GraphView& graph, const std::string& value) {
  const int64_t from_back = layer.as<Conv>() ? layer.weights.dim() - 1 : 1;
  const int64_t channels = layer.channels();
  if (!constant || (constant->dim() > 1 && constant->dim() > least_rank(layer, graph, value))) return {};
  const bool is_along_channels =
      constant->dim() >= from_back && constant->size(-from_back) == channels && constant->numel() == channels;
  return is_along_channels || constant->numel() == 1 ? constant->reshape({-1}).expand({channels}) : Tensor{};
}

void attach_original(Node& fused, std::vector<Node> nodes, const GraphView& graph) {
  Graph original;
  std::unordered_set<std::string> defined{""};
  for (const std::string& input : fused.inputs) original.inputs.push_back({defined.insert(input).second ? input : ""});
  for (const Node& node : nodes) {
    for (const std::string& input : node.inputs) {
      if (!defined.insert(input).second) continue;
      if (const Value* constant = graph.constant(input)) {
        original.initializers.push_back({input, *constant});
      } else {
        original.inputs.push_back({input});
        fused.inputs.push_back(input);
      }
    }
    defined.insert(node.outputs.begin(), node.outputs.end());
  }
  for (const std::string& output : fused.outputs) original.outputs.push_back({output});
  original.nodes = std::move(nodes);
  fused.attributes["original"] = {std::move(original)};
}

std::vector<Layer> layers_in(const Node* node) {
  if (const auto* separable = details_of<SeparableConv>(node)) return separable->chain;
  const auto* layer = details_of<Layer>(node);
  return layer ? std::vector{*layer} : std::vector<Layer>{};
}

bool is_last_axis(const GraphView& graph, const std::string& value, int64_t axis) {
  return axis == -1 || (axis >= 0 && graph.shape(value).rank().value_or(0) - 1 == axis);
}

const Tensor* float_constant(const GraphView& graph, const std::string& value) {
  const Tensor* constant = graph.constant_tensor(value);
  return constant && constant->scalar_type() == at::kFloat ? constant : nullptr;
}

std::optional<float> scalar_constant(const GraphView& graph, const std::string& value) {
  const Tensor* constant = float_constant(graph, value);
  return constant && constant->dim() == 0 ? std::optional(*floats(*constant)) : std::nullopt;
}

Names channel_parts(const GraphView& graph, const std::string& value) {
  const Node* concat = graph.sole_producer(value, "Concat");
  return concat && concat->attr<int64_t>("axis", 1) == 1 ? concat->inputs : Names{value};
}

}  // namespace rushlight::fast
