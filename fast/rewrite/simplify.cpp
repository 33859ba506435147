// Rewrites that hold on any device: folding constants, dropping what does nothing, sharing what is computed twice.
#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "fast/rewrite/held_weights.h"
#include "fast/rewrite/widen.h"

namespace rushlight::fast {
namespace {

// A node is not folded if it could make a tensor this much larger than its inputs.
constexpr double kFoldedElements = 1 << 24;

// An upper estimate, from the two ways in which small inputs make a large output: sizes as values, and broadcasting.
double largest_output(const Node& node, const Kernel& kernel, const std::vector<Value>& inputs) {
  // Their scales go along an axis or in blocks, and so do not broadcast.
  if (node.is("DequantizeLinear") || node.is("QuantizeLinear")) return 0;
  Doubles sizes;
  double growth = 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_tensor()) continue;
    const Tensor& input = inputs[i].tensor();
    if (kernel.host_inputs().has(i) && !node.is("Slice") && !node.is("Reshape")) {
      for (const double value : to_doubles(input))
        growth *= node.is("Range") && i == 2 ? 1 / std::abs(value) : std::max(std::abs(value), 1.0);
      continue;
    }
    sizes.resize(std::max(sizes.size(), input.sizes().size()), 1);
    for (int64_t axis = 0; axis < input.dim(); ++axis) {
      sizes[static_cast<size_t>(axis)] =
          std::max(sizes[static_cast<size_t>(axis)], static_cast<double>(input.size(-1 - axis)));
    }
  }
  for (const double size : sizes) growth *= size;
  return growth;
}

std::optional<Patch> fold_constants(const Node& node, const GraphView& graph) {
  const auto is_known = [&](const std::string& name) { return name.empty() || graph.constant(name); };
  // Folding a node of halves now would round its result. It is offered again when it takes floats.
  if (!std::ranges::all_of(node.inputs, is_known) || will_be_widened(node, graph) || holds_weights(node, graph))
    return std::nullopt;
  return evaluated(node, graph);
}

std::optional<Patch> drop_identity(const Node& node, const GraphView& graph) {
  const ElementType type = graph.element_type(node.inputs[0]);
  bool is_identity = node.is("Identity");
  if (node.is("Dropout")) {
    const Tensor* training = node.has_input(2) ? graph.constant_tensor(node.inputs[2]) : nullptr;
    is_identity = (!node.has_output(1) || graph.uses(node.outputs[1]) == 0) &&
                  (!node.has_input(2) || (training && !training->any().item<bool>()));
  } else if (node.is("Concat") && node.inputs.size() == 1) {
    const int64_t rank = graph.shape(node.inputs[0]).rank().value_or(0);
    const auto axis = node.attr<int64_t>("axis", 1);
    is_identity = axis >= -rank && axis < rank;
  } else if (node.is("Cast") && node.opset >= 6 && keeps_types(graph.target())) {
    // A half-precision value may be held as a float, which the Cast then rounds.
    const bool may_round = is_half(type);
    is_identity =
        type != ElementType::kUndefined && !may_round && node.attr<int64_t>("to") == static_cast<int64_t>(type);
  }
  return is_identity ? std::optional(Patch::alias(node.outputs[0], node.inputs[0])) : std::nullopt;
}

// A Cast needs no second input, so it can be folded or dropped.
std::optional<Patch> settle_cast_like(const Node& node, const GraphView& graph) {
  const ElementType type = graph.element_type(node.inputs[1]);
  if (type == ElementType::kUndefined || graph.target().precision == Precision::kFloat64) return std::nullopt;
  Node cast = node;
  cast.op_type = "Cast";
  cast.inputs.pop_back();
  cast.attributes["to"] = {static_cast<int64_t>(type)};
  return Patch::replace_with(std::move(cast));
}

// A captured constant becomes an initializer of the subgraphs, where it can be folded and packed.
std::optional<Patch> sink_constants(const Node& node, const GraphView& graph) {
  const auto captures = node.inputs | std::views::reverse | std::views::take(node.captures);
  const auto is_constant = [&](const std::string& name) { return graph.constant(name) != nullptr; };
  if (std::ranges::none_of(captures, is_constant)) return std::nullopt;
  Node result = node;
  const size_t given = node.inputs.size() - node.captures;
  for (Graph* subgraph : result.subgraphs()) {
    const std::vector<ValueInfo> inputs = subgraph->inputs;
    const size_t own = inputs.size() - node.captures;
    subgraph->inputs.resize(own);
    for (size_t i = 0; i < node.captures; ++i) {
      const Value* constant = graph.constant(node.inputs[given + i]);
      if (!constant) subgraph->inputs.push_back(inputs[own + i]);
      if (constant && !inputs[own + i].name.empty())
        subgraph->initializers.push_back({inputs[own + i].name, *constant});
    }
  }
  const auto sunk = std::ranges::remove_if(result.inputs | std::views::drop(given), is_constant);
  result.captures -= sunk.size();
  result.inputs.erase(sunk.begin(), sunk.end());
  return Patch::replace_with(std::move(result));
}

// What makes a node equal to another; empty if it should not be compared.
std::string signature(const Node& node, const GraphView& graph) {
  constexpr int64_t kComparedElements = 8;
  const Operator* op = graph.target().registry->find(node);
  if (!op || op->dependence == Dependence::kUnknown || node.outputs.size() != 1 || node.details.has_value()) return "";
  std::string result = text("{} {}", node.qualified_op(), node.opset);
  for (const auto& [key, attribute] : node.attributes) {
    const auto* list = std::get_if<Ints>(&attribute.value);
    const auto* number = std::get_if<int64_t>(&attribute.value);
    if (!list && !number) return "";
    result += text(" {}={}", key, join(list ? *list : Ints{*number}));
  }
  for (const std::string& input : node.inputs) {
    const Tensor* constant = graph.constant_tensor(input);
    const bool by_value = constant && constant->numel() <= kComparedElements && constant->is_contiguous();
    const std::string_view bytes =
        by_value ? std::string_view(static_cast<const char*>(constant->const_data_ptr()), constant->nbytes()) : input;
    result += text(" {}#{}:{}", by_value ? describe(*constant) : "", bytes.size(), bytes);
  }
  return result;
}

void share_equal_nodes(Graph& graph, const GraphView& view) {
  absl::flat_hash_map<std::string, std::string> first_output;
  absl::flat_hash_map<std::string, std::string> replacements;
  const auto replace = [&](std::string& name) {
    if (const auto found = replacements.find(name); found != replacements.end()) name = found->second;
  };
  std::vector<Node> kept;
  kept.reserve(graph.nodes.size());
  first_output.reserve(graph.nodes.size());
  for (Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, replace);
    if (const std::string key = signature(node, view); !key.empty()) {
      const auto [first, is_new] = first_output.emplace(key, node.outputs[0]);
      if (!is_new) {
        replacements[node.outputs[0]] = first->second;
        continue;
      }
    }
    kept.push_back(std::move(node));
  }
  graph.nodes = std::move(kept);
  for (ValueInfo& output : graph.outputs) replace(output.name);
}

}  // namespace

std::optional<Patch> evaluated(const Node& node, const GraphView& graph) {
  std::vector<Value> inputs;
  double input_elements = 0;
  for (const std::string& name : node.inputs) {
    const Value* constant = graph.constant(name);
    if (!constant && !name.empty()) return std::nullopt;
    inputs.push_back(constant ? *constant : Value{});
    if (inputs.back().is_tensor()) input_elements += static_cast<double>(inputs.back().tensor().numel());
  }
  const Target host{.registry = graph.target().registry};
  const Operator* op = host.registry->find(node);
  // A run in another precision must not be given values that were computed in float.
  const bool is_exact = keeps_types(graph.target()) || node.inputs.empty();
  if (!op || op->dependence == Dependence::kUnknown || !is_exact) return std::nullopt;
  const Kernel kernel = build_kernel(node, host);
  Graph alone{.nodes = {node}};
  for (const std::string& name : node.inputs) alone.inputs.push_back({name});
  for (const std::string& name : node.outputs) alone.outputs.push_back({name});
  Patch patch;
  try {
    if (!(largest_output(node, kernel, inputs) <= input_elements + kFoldedElements)) return std::nullopt;
    Context context;
    std::vector<Value> outputs = Plan(std::move(alone), host).run(std::move(inputs), context);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!node.has_output(i)) continue;
      if (outputs[i].element_type() == ElementType::kUndefined) return std::nullopt;
      patch.constants.push_back({node.outputs[i], std::move(outputs[i])});
    }
  } catch (const Error&) {
    return std::nullopt;  // The node may be in a branch that never runs. If it does run, it fails then.
  }
  return patch;
}

void add_simplifications(Registry& ops) {
  ops.add(Rule{"drop_identity", Stage::kSimplify, {"Identity", "Dropout", "Cast", "Concat"}, drop_identity});
  ops.add(Rule{"settle_cast_like", Stage::kSimplify, {"CastLike"}, settle_cast_like});
  ops.add(Rule{"fold_constants", Stage::kSimplify, {}, fold_constants});
  ops.add(Rule{"sink_constants", Stage::kSimplify, {"If", "Loop", "Scan", "SequenceMap"}, sink_constants});
  ops.add(Pass(share_equal_nodes));
}

}  // namespace rushlight::fast
