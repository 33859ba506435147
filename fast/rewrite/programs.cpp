// Marks the stretches of small nodes, and the loops, that are compiled into programs.
#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "fast/program/program.h"
#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

// Larger weights are worth several threads, and a node of their own.
constexpr int64_t kMostWeightsInAStretch = 65536;
constexpr size_t kMostNodesInAStretch = 256;

// Whether the sizes that are known already make a value too large for a program.
bool is_surely_large(const KnownShape& shape) {
  double least = 1;
  for (const int64_t size : shape.sizes.value_or(at::DimVector{}))
    least *= size == KnownShape::kFree ? 1 : static_cast<double>(size);
  return least > kMostRegisterElements;
}

// Shape arithmetic stays outside, where it is computed once for each set of shapes.
bool belongs_in_a_stretch(const Node& node, const GraphView& view) {
  if (!is_compilable(node) || view.target().registry->is_users(node)) return false;
  if (const auto* layer = details_of<Layer>(&node);
      layer && (layer->weights.numel() > kMostWeightsInAStretch || layer->as<Linear>()->codes))
    return false;
  const auto is_fused = [](const Node& member) { return member.domain == kDomain; };
  if (node.op_type == "Pointwise" && std::ranges::any_of(node.attr<Graph>("original").nodes, is_fused)) return false;
  const auto is_large = [&](const std::string& value) { return is_surely_large(view.shape(value)); };
  const auto has_usable_type = [&](const std::string& input) {
    return input.empty() || view.constant_tensor(input) || view.element_type(input) == ElementType::kFloat ||
           view.element_type(input) == ElementType::kBool;
  };
  return std::ranges::all_of(node.inputs, has_usable_type) && std::ranges::none_of(node.inputs, is_large) &&
         std::ranges::none_of(node.outputs, is_large);
}

void group_stretches(Graph& graph, const GraphView& view) {
  if (!has_fused_kernels(view.target())) return;
  absl::flat_hash_map<std::string, size_t> last_read;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& input : graph.nodes[i].inputs) last_read[input] = i;
  }
  for (const ValueInfo& output : graph.outputs) last_read[output.name] = graph.nodes.size();

  std::vector<Node> nodes;
  for (size_t begin = 0, end = 0; begin < graph.nodes.size(); begin = end) {
    while (end < graph.nodes.size() && end - begin < kMostNodesInAStretch &&
           belongs_in_a_stretch(graph.nodes[end], view))
      ++end;
    end = std::max(end, begin + 1);
    const std::span members(graph.nodes.data() + begin, end - begin);
    if (std::ranges::count_if(members, std::not_fn(is_movement)) < 2) {
      std::ranges::move(members, std::back_inserter(nodes));
      continue;
    }
    Node& fused = nodes.emplace_back(fused_node("Compiled", members.back(), {}));
    fused.outputs.clear();
    for (const Node& member : members) {
      std::ranges::copy_if(member.outputs, std::back_inserter(fused.outputs),
                           [&](const std::string& output) { return !output.empty() && last_read[output] >= end; });
    }
    attach_original(fused, {std::make_move_iterator(members.begin()), std::make_move_iterator(members.end())}, view);
  }
  graph.nodes = std::move(nodes);
}

void compile_loops(Graph& graph, const GraphView& view) {
  for (Node& node : graph.nodes) {
    const bool is_loop =
        (node.is("Loop") && node.inputs.size() >= node.captures + 2) || (node.is("Scan") && node.opset >= 9);
    if (is_loop && has_fused_kernels(view.target()) && !view.target().registry->is_users(node)) node.domain = kDomain;
  }
}

}  // namespace

void add_program_passes(Registry& ops) {
  ops.add(Pass(group_stretches));
  ops.add(Pass(compile_loops));
}

}  // namespace rushlight::fast
