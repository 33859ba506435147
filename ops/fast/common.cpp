#include "ops/fast/common.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "ops/families.h"

namespace rushlight::ops {

void add_fast_plan(Registry& ops) {
  using namespace fast;
  for (const auto add : {add_simplifications, add_widening, add_recognitions, add_attention, add_blockwise,
                         add_channel_affine, add_conv, add_linear, add_quantized, add_epilogues, add_normalization,
                         add_pools, add_recurrent, add_separable, add_tensor_ops, add_pointwise, add_compiled}) {
    add(ops);
  }
}

namespace fast {

bool keeps_types(const Target& target) {
  return target.precision != Precision::kFloat64 && target.precision != Precision::kFloat16;
}

bool has_fused_kernels(const Target& target) { return target.device.is_cpu() && keeps_types(target); }

void add_float_rule(Registry& ops, Rule rule) { add_rule_for(keeps_types, ops, std::move(rule)); }
void add_cpu_rule(Registry& ops, Rule rule) { add_rule_for(has_fused_kernels, ops, std::move(rule)); }

void add_rule_for(bool (*serves)(const Target&), Registry& ops, Rule rule) {
  rule.propose = [serves, propose = std::move(rule.propose)](const Node& node, const GraphView& graph) {
    return serves(graph.target()) ? propose(node, graph) : std::nullopt;
  };
  ops.add(std::move(rule));
}

Node fused_node(const std::string& op_type, const Node& replaced, Names inputs, Attributes attributes) {
  return {op_type, std::move(inputs), replaced.outputs, std::move(attributes), replaced.name, kDomain, "", "", 1};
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

Kernel or_original(const Node& fused, const Target& target, std::function<bool(Call&)> attempt) {
  return [original = Plan(fused.attr<Graph>("original"), target), attempt = std::move(attempt)](Call& call) {
    if (attempt(call)) return;
    std::vector<Value> inputs;
    inputs.reserve(call.input_count());
    for (size_t i = 0; i < call.input_count(); ++i) inputs.push_back(call.take(i));
    try {
      std::vector<Value> outputs = original.run(std::move(inputs), call.context());
      for (size_t i = 0; i < outputs.size(); ++i) call.set(i, std::move(outputs[i]));
    } catch (const Error& error) {
      throw LocatedError(error.what());
    }
  };
}

Rule wrap_in(const std::string& op_type, Names on, std::function<bool(const Node&)> applies) {
  const auto propose = [op_type, applies = std::move(applies)](const Node& node,
                                                               const GraphView& graph) -> std::optional<Patch> {
    if (graph.element_type(node.inputs[0]) != ElementType::kFloat || (applies && !applies(node))) return std::nullopt;
    Node fused = fused_node(op_type, node, node.inputs, node.attributes);
    attach_original(fused, {node}, graph);
    return Patch::replace_with(std::move(fused));
  };
  return {"lower_to_" + op_type, Stage::kFuse, std::move(on), propose};
}

const Tensor* float_constant(const GraphView& graph, const std::string& value) {
  const Tensor* constant = graph.constant_tensor(value);
  return constant && constant->scalar_type() == at::kFloat ? constant : nullptr;
}

std::optional<float> scalar_constant(const GraphView& graph, const std::string& value) {
  const Tensor* constant = float_constant(graph, value);
  return constant && constant->dim() == 0 ? std::optional(*floats(*constant)) : std::nullopt;
}

Tensor tensor_attr(const Node& node, std::string_view key) {
  const auto* constant = node.find_attr<Constant>(key);
  return constant ? constant->value.tensor() : Tensor{};
}

bool is_exact_weight(float weight) {
  constexpr float kFinestFraction = 256;
  return std::trunc(weight * kFinestFraction) == weight * kFinestFraction;
}

Tensor dense(const Tensor& x, at::MemoryFormat format) {
  return x.is_contiguous(format) ? x : allocate(x.sizes(), x.scalar_type(), format).copy_(x);
}

}  // namespace fast
}  // namespace rushlight::ops
