// What keeps an exported decoder from copying its cache.
#include <algorithm>

#include "fast/rewrite/rules.h"
#include "ops/microsoft/expansion.h"

namespace rushlight::fast {
namespace {

// A value that only its shape is asked of need not be made. Exporters ask that of the cache after they have cast it or
// repeated its heads, which attention can do without.
std::optional<Patch> measure_without_copying(const Node& node, const GraphView& graph) {
  const Node* source = graph.producer(node.inputs[0]);
  if (!source || !(source->is("Cast") || source->is("Reshape"))) return std::nullopt;
  Node measure = node;
  if (source->is("Cast")) {
    measure.inputs = {source->inputs[0]};
    return Patch::replace_with(std::move(measure));
  }
  const Node* repeat = graph.producer(source->inputs[0]);
  if (!repeat || !repeat->is("Expand") || graph.constant(repeat->inputs[0])) return std::nullopt;
  // Any shape of one repeated element is a view.
  microsoft::Expansion x(node, [&] { return graph.fresh_name(node.outputs[0]); });
  Node reshape = *source;
  reshape.inputs[0] = x("Expand", {x.constant(int_scalar(0)), x("Shape", {source->inputs[0]})});
  measure.inputs = reshape.outputs = {graph.fresh_name(node.outputs[0])};
  x.patch.nodes.insert(x.patch.nodes.end(), {reshape, measure});
  return std::move(x.patch);
}

// The result must be an output, which the caller or a Loop can feed back.
void mark_growing_values(Graph& graph, const GraphView& view) {
  for (Node& node : graph.nodes) {
    if (!has_fused_kernels(view.target()) || !extends_an_input(node, view) || view.target().registry->is_users(node) ||
        !std::ranges::contains(graph.outputs, node.outputs[0], &ValueInfo::name))
      continue;
    node.domain = kDomain;
    node.opset = 1;
  }
}

}  // namespace

bool extends_an_input(const Node& node, const GraphView& graph) {
  if (!node.is("Concat") || node.inputs.size() != 2) return false;
  const std::string& past = node.inputs[0];
  const ElementType type = graph.element_type(past);
  return (type == ElementType::kFloat || is_half(type)) && !graph.producer(past) && !graph.constant(past) &&
         graph.shape(past).size(node.attr<int64_t>("axis", 1)) == KnownShape::kFree;
}

void add_cache_rules(Registry& ops) {
  add_cpu_rule(ops, {"measure_without_copying", Stage::kSimplify, {"Shape"}, measure_without_copying});
  ops.add(Pass(mark_growing_values));
}

}  // namespace rushlight::fast
