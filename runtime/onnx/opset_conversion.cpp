// Moving a graph to another opset, with libonnx's converter.
#include <onnx/shape_inference/implementation.h>
#include <onnx/version_converter/convert.h>

#include <algorithm>
#include <unordered_set>

#include "runtime/onnx/proto.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight {
namespace {

constexpr int64_t kReadConstantSize = 128;

bool changes_meaning(const Graph& graph, int64_t from, int64_t to) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return (node.domain.empty() && find_schema("", node.op_type, from) != find_schema("", node.op_type, to)) ||
           std::ranges::any_of(node.subgraphs(), [&](const Graph* inner) { return changes_meaning(*inner, from, to); });
  });
}

}  // namespace

Graph convert_opset(Graph graph, const Opsets& opsets, int64_t version) {
  const auto from = opsets.find("");
  if (from == opsets.end() || !changes_meaning(graph, from->second, version)) return graph;

  // The converter copies a model several times, so weights go through it as inputs.
  const std::vector<ValueInfo> inputs = graph.inputs;
  std::unordered_set<std::string> listed;
  for (const ValueInfo& input : inputs) listed.insert(input.name);
  std::vector<Constant> weights;
  for (const SparseConstant& sparse : std::exchange(graph.sparse_initializers, {}))
    graph.initializers.push_back({sparse.values.name, sparse.dense()});
  std::erase_if(graph.initializers, [&](const Constant& initializer) {
    if (element_count(initializer.value.shape()) <= kReadConstantSize) return false;
    if (!listed.contains(initializer.name)) graph.inputs.push_back({initializer.name, Type::of(initializer.value)});
    weights.push_back(initializer);
    return true;
  });
  graph.value_info.clear();

  return in_context([&] { return text("cannot convert from opset {} to {}", from->second, version); },
                    [&] {
                      onnx::ModelProto proto;
                      to_proto(Model{.graph = std::move(graph), .opsets = opsets}, proto);
                      onnx::shape_inference::InferShapes(proto);
                      proto = onnx::version_conversion::ConvertVersion(proto, static_cast<int>(version));
                      Graph converted = from_proto(proto, {}).graph;
                      converted.inputs = inputs;
                      std::ranges::move(weights, std::back_inserter(converted.initializers));
                      return converted;
                    });
}

}  // namespace rushlight
