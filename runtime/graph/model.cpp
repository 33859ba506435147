#include "rushlight/model.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "rushlight/carrier.h"
#include "support/text.h"

namespace rushlight {
namespace {

std::string_view kind_of(const Attribute& attribute) {
  static constexpr auto kKinds = std::to_array<std::string_view>(
      {"INT", "FLOAT", "STRING", "TENSOR", "SPARSE_TENSOR", "GRAPH", "TYPE_PROTO", "INTS", "FLOATS", "STRINGS",
       "TENSORS", "SPARSE_TENSORS", "GRAPHS", "TYPE_PROTOS", "a reference to a function's attribute"});
  return kKinds[attribute.value.index()];
}

constexpr size_t kShownItems = 8;
constexpr size_t kShownCharacters = 40;

std::string spell(int64_t value) { return text("{}", value); }
std::string spell(float value) { return text("{}", value); }
std::string spell(const Constant& constant) { return describe(constant.value); }
std::string spell(const SparseConstant& sparse) { return "sparse" + describe(sparse.shape); }
std::string spell(const Graph& graph) { return text("graph of {} nodes", graph.nodes.size()); }
std::string spell(const Type& type) { return describe(type); }
std::string spell(const AttributeReference& reference) { return "@" + reference.name; }
std::string spell(const std::string& value) {
  return value.size() > kShownCharacters ? text("({} bytes)", value.size()) : value;
}
template <class T>
std::string spell(const std::vector<T>& items) {
  if (items.size() > kShownItems) return text("({} items)", items.size());
  return "[" + join(items, ",", [](const T& item) { return spell(item); }) + "]";
}

template <class GraphType, class NodeType>
std::vector<GraphType*> graphs_of(NodeType& node) {
  std::vector<GraphType*> graphs;
  for (auto& [key, attribute] : node.attributes) {
    if (auto* graph = std::get_if<Graph>(&attribute.value)) graphs.push_back(graph);
    if (auto* list = std::get_if<std::vector<Graph>>(&attribute.value)) {
      for (auto& graph : *list) graphs.push_back(&graph);
    }
  }
  return graphs;
}

}  // namespace

Value SparseConstant::dense() const {
  const Carrier carrier(Carry::kBits, {&values.value, 1});
  const Tensor stored = carrier.encode(values.value);
  Tensor positions = indices.value.tensor();
  const Tensor result = at::zeros({element_count(shape)}, stored.options());
  if (positions.dim() == 2) {
    require(positions.size(1) == std::ssize(shape) && (positions >= 0).all().item<bool>() &&
                (positions < int_tensor(shape)).all().item<bool>(),
            "sparse tensor '{}' has coordinates outside {}", values.name, describe(shape));
    positions = (positions * int_tensor(result.view(shape).strides())).sum(1);
  }
  return carrier.decode(result.index_copy(0, positions, stored).view(shape));
}

std::string describe(const Attribute& attribute) {
  return std::visit([](const auto& value) { return spell(value); }, attribute.value);
}

std::string Node::qualified_op() const { return domain.empty() ? op_type : domain + ":" + op_type; }

const std::string& Node::id() const {
  const auto output = std::ranges::find_if_not(outputs, &std::string::empty);
  return name.empty() && output != outputs.end() ? *output : name;
}

std::string Node::label() const { return text("{} '{}' ({})", id() == name ? "node" : "the node of", id(), op_type); }

size_t Node::choice(std::string_view key, std::initializer_list<std::string_view> choices) const {
  const auto& value = attr<std::string>(key);
  const auto* found = std::ranges::find(choices, value);
  if (found == choices.end()) fail("attribute '{}' is '{}', but must be one of {}", key, value, join(choices));
  return static_cast<size_t>(found - choices.begin());
}

std::vector<Graph*> Node::subgraphs() { return graphs_of<Graph>(*this); }
std::vector<const Graph*> Node::subgraphs() const { return graphs_of<const Graph>(*this); }

void for_each_name(Node& node, const std::function<void(std::string&)>& visit) {
  for (std::string& input : node.inputs) visit(input);
  for (std::string& output : node.outputs) visit(output);
  for (Graph* graph : node.subgraphs()) for_each_name(*graph, visit);
}

void for_each_name(Graph& graph, const std::function<void(std::string&)>& visit) {
  for (ValueInfo& input : graph.inputs) visit(input.name);
  for (ValueInfo& output : graph.outputs) visit(output.name);
  for (ValueInfo& info : graph.value_info) visit(info.name);
  for (Constant& initializer : graph.initializers) visit(initializer.name);
  for (SparseConstant& initializer : graph.sparse_initializers) visit(initializer.values.name);
  for (Node& node : graph.nodes) for_each_name(node, visit);
}

void Node::fail_missing_attribute(std::string_view key) { fail("attribute '{}' is required", key); }

void Node::fail_attribute_type(std::string_view key, const Attribute& wanted) const {
  fail("attribute '{}' must be {}, not {}", key, kind_of(wanted), kind_of(attributes.find(key)->second));
}

}  // namespace rushlight
