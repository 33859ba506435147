// Keeps float16 and bfloat16 values in float from one node to the next.
//
// Converters leave graphs that work only so: the square in an RMS normalization is beyond float16. Each node is put
// between Casts, to float and back. The next node reads the float, and the Cast back is dropped unless something needs
// the declared type: an output, a subgraph, or an operator that looks at the type.
#include "fast/rewrite/widen.h"

#include <algorithm>

#include "fast/program/program.h"
#include "fast/rewrite/held_weights.h"
#include "rushlight/schema.h"

namespace rushlight::fast {
namespace {

using enum ElementType;

// All readers of a value must find the same float, or no pattern that reads it twice would match. So its name is
// not a fresh one, but one that no exporter writes.
std::string wide_name(const std::string& value) { return value + "~(as float)"; }

bool has_wide_form(const GraphView& graph, const std::string& value) {
  return graph.producer(wide_name(value)) || graph.constant(wide_name(value));
}

Node cast_node(const std::string& from, const std::string& to, ElementType type, const Node& beside) {
  constexpr int64_t kOpset = 13;
  return {"Cast", {from}, {to}, {{"to", {static_cast<int64_t>(type)}}}, beside.name, "", "", "", kOpset};
}

// The half type of each input and output, or kUndefined for those of any other type.
struct HalfTypes {
  std::vector<ElementType> inputs;
  std::vector<ElementType> outputs;
};

// Nothing if the node cannot take floats in their place, or may give halves all the same.
std::optional<HalfTypes> half_types_by_schema(const Node& node, const Schema& schema, const GraphView& graph) {
  std::map<std::string, ElementType> variables;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const ElementType type = graph.element_type(node.inputs[i]);
    if (!is_half(type)) continue;
    const Schema::Parameter& input = *schema.input(i);
    if (!std::ranges::contains(input.allowed_types, "tensor(float)")) return std::nullopt;
    variables[input.type_variable] = type;
  }
  HalfTypes types;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const ElementType shared = node.has_input(i) ? variables[schema.input(i)->type_variable] : kUndefined;
    const ElementType own = graph.element_type(node.inputs[i]);
    if (is_half(shared) && own != shared && own != kUndefined) return std::nullopt;  // The node reports that.
    types.inputs.push_back(shared);
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const Schema::Parameter& output = *schema.output(i);
    types.outputs.push_back(node.has_output(i) ? variables[output.type_variable] : kUndefined);
    const auto has_half = [](const std::string& type) { return type.contains("float16"); };
    if (node.has_output(i) && !is_half(types.outputs[i]) && std::ranges::any_of(output.allowed_types, has_half))
      return std::nullopt;
  }
  return types;
}

std::optional<HalfTypes> half_types(const Node& node, const GraphView& graph) {
  if (const Schema* schema = find_schema(node)) return half_types_by_schema(node, *schema, graph);
  const Operator* op = graph.target().registry->find(node);
  if (!op || !op->output_type) return std::nullopt;
  const auto if_half = [](ElementType type) { return is_half(type) ? type : kUndefined; };
  HalfTypes types;
  for (const std::string& input : node.inputs) {
    if (!input.empty() && graph.element_type(input) == kUndefined) return std::nullopt;
    types.inputs.push_back(if_half(graph.element_type(input)));
  }
  for (size_t i = 0; i < node.outputs.size(); ++i)
    types.outputs.push_back(node.has_output(i) ? if_half(op->output_type(node, i, graph)) : kUndefined);
  // Its cache stays as it is: widening that would cost each step more than attending to it.
  if (node.qualified_op() == "com.microsoft:GroupQueryAttention" && node.has_input(3) && node.has_input(4)) {
    types.inputs[3] = types.inputs[4] = kUndefined;
    std::ranges::fill(types.outputs | std::views::drop(1), kUndefined);
  }
  return types;
}

// A Cast to a wider real type loses nothing, and so needs no rounding first.
std::optional<Patch> widen_cast(const Node& node, const GraphView& graph) {
  const auto* to = node.opset >= 6 ? node.find_attr<int64_t>("to") : nullptr;
  if (!to || !has_wide_form(graph, node.inputs[0])) return std::nullopt;
  if (*to == static_cast<int64_t>(graph.element_type(node.inputs[0])))  // It only rounds.
    return Patch::replace_with(
        cast_node(wide_name(node.inputs[0]), node.outputs[0], graph.element_type(node.inputs[0]), node));
  if (*to == static_cast<int64_t>(kFloat)) return Patch::alias(node.outputs[0], wide_name(node.inputs[0]));
  if (*to != static_cast<int64_t>(kDouble)) return std::nullopt;
  return Patch::replace_with(cast_node(wide_name(node.inputs[0]), node.outputs[0], kDouble, node));
}

std::optional<Patch> widen(const Node& node, const GraphView& graph) {
  const auto holds_half = [&](const std::string& input) { return is_half(graph.element_type(input)); };
  if (std::ranges::none_of(node.inputs, holds_half) || !node.subgraphs().empty() ||
      graph.target().registry->is_users(node))
    return std::nullopt;
  if (node.is("Cast")) return widen_cast(node, graph);
  // The type of a scale says in which type the division is done.
  if (node.is("CastLike") || node.is("BitCast") || node.is("QuantizeLinear")) return std::nullopt;
  // Moving halves rounds nothing, and so an embedding table stays as small as it is.
  const auto is_wide = [&](const std::string& input) { return has_wide_form(graph, input); };
  if ((is_movement(node) || node.is("Shape") || node.is("Size")) && std::ranges::none_of(node.inputs, is_wide))
    return std::nullopt;
  if (extends_an_input(node, graph)) return std::nullopt;  // Likewise a decoder's cache.
  const std::optional<HalfTypes> types = half_types(node, graph);
  if (!types || std::ranges::none_of(types->inputs, is_half)) return std::nullopt;

  Patch patch;
  Node wide = node;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!is_half(types->inputs[i])) continue;
    const std::string& input = node.inputs[i];
    const bool is_made = is_wide(input) || std::ranges::contains(wide.inputs, wide_name(input));
    wide.inputs[i] = wide_name(input);
    if (is_made) continue;
    if (const Tensor* constant = graph.constant_tensor(input); constant && !is_worth_holding(*constant)) {
      patch.constants.push_back({wide.inputs[i], allocate(constant->sizes()).copy_(*constant)});
    } else {
      patch.nodes.push_back(cast_node(input, wide.inputs[i], kFloat, node));
    }
  }
  const size_t position = patch.nodes.size();
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (!is_half(types->outputs[i])) continue;
    wide.outputs[i] = wide_name(node.outputs[i]);
    if (graph.uses(node.outputs[i]) > 0)
      patch.nodes.push_back(cast_node(wide.outputs[i], node.outputs[i], types->outputs[i], node));
  }
  patch.nodes.insert(patch.nodes.begin() + static_cast<ptrdiff_t>(position), std::move(wide));
  return patch;
}

}  // namespace

bool will_be_widened(const Node& node, const GraphView& graph) {
  return has_fused_kernels(graph.target()) && !node.is("Cast") && widen(node, graph).has_value();
}

void add_widening(Registry& ops) { add_cpu_rule(ops, {"widen", Stage::kWiden, {}, widen}); }

}  // namespace rushlight::fast
