// Exporters build the shape for a Reshape from a dozen nodes that take sizes apart and put them together again. Each
// such list becomes one node, rushlight:Sizes.
#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

// No exporter nests deeper or writes longer lists. These bound the search.
constexpr int kDeepest = 8;
constexpr int64_t kLongestList = 16;

// shape[index] * factor + offset, where `shape` names the output of a Shape node. If it is empty, the offset alone.
struct Term {
  std::string shape;
  int64_t index = 0;
  int64_t factor = 1;
  int64_t offset = 0;
};
using Terms = std::optional<std::vector<Term>>;

// Nothing unless the value is a constant of int64, with one axis or none.
std::optional<Ints> constant_list(const GraphView& graph, const std::string& value) {
  const Tensor* constant = graph.constant_tensor(value);
  const bool is_list =
      constant && constant->scalar_type() == at::kLong && constant->dim() <= 1 && constant->numel() <= kLongestList;
  return is_list ? std::optional(to_ints(*constant)) : std::nullopt;
}

Terms terms_of(const GraphView& graph, const std::string& value, int depth);

Terms gathered(const GraphView& graph, const Node& node, int depth) {
  const std::optional<Ints> indices = constant_list(graph, node.inputs[1]);
  const bool takes_list = indices && graph.shape(node.inputs[0]).rank() == 1;
  const Terms all = takes_list ? terms_of(graph, node.inputs[0], depth) : std::nullopt;
  if (!all) return std::nullopt;
  std::vector<Term> terms;
  for (const int64_t index : *indices) {
    if (index < -std::ssize(*all) || index >= std::ssize(*all)) return std::nullopt;
    terms.push_back((*all)[static_cast<size_t>(index < 0 ? index + std::ssize(*all) : index)]);
  }
  return terms;
}

Terms concatenated(const GraphView& graph, const Node& node, int depth) {
  std::vector<Term> terms;
  for (const std::string& part : node.inputs) {
    const Terms more = terms_of(graph, part, depth);
    if (!more || std::ssize(terms) + std::ssize(*more) > kLongestList) return std::nullopt;
    terms.append_range(*more);
  }
  return terms;
}

// A Mul or an Add of a constant number.
Terms shifted_or_scaled(const GraphView& graph, const Node& node, int depth) {
  const size_t side = graph.constant(node.inputs[0]) ? 1 : 0;
  const std::optional<Ints> number = constant_list(graph, node.inputs[1 - side]);
  Terms terms = number && number->size() == 1 ? terms_of(graph, node.inputs[side], depth) : std::nullopt;
  if (!terms) return std::nullopt;
  for (Term& term : *terms) {
    const bool overflows = node.is("Add") ? __builtin_add_overflow(term.offset, number->front(), &term.offset)
                                          : __builtin_mul_overflow(term.offset, number->front(), &term.offset) ||
                                                __builtin_mul_overflow(term.factor, number->front(), &term.factor);
    if (overflows) return std::nullopt;
  }
  return terms;
}

Terms terms_of(const GraphView& graph, const std::string& value, int depth) {
  std::vector<Term> terms;
  if (const std::optional<Ints> numbers = constant_list(graph, value)) {
    for (const int64_t number : *numbers) terms.push_back({.offset = number});
    return terms;
  }
  const Node* node = graph.producer(value);
  const KnownShape& shape = graph.shape(value);
  if (!node || depth == kDeepest || shape.rank().value_or(2) > 1 || graph.target().registry->is_users(*node))
    return std::nullopt;
  if (node->is("Unsqueeze")) return terms_of(graph, node->inputs[0], depth + 1);
  if (node->is("Gather")) return gathered(graph, *node, depth + 1);
  if (node->is("Concat")) return concatenated(graph, *node, depth + 1);
  if (node->is("Mul") || node->is("Add")) return shifted_or_scaled(graph, *node, depth + 1);
  if (!node->is("Shape") || shape.size(0) == KnownShape::kFree) return std::nullopt;
  for (int64_t index = 0; index < shape.size(0); ++index) terms.push_back({value, index});
  return terms;
}

// The terms are attributes, so that equal lists are shared as other nodes are.
Node sizes_node(const Node& replaced, const std::vector<Term>& terms) {
  Node node = fused_node("Sizes", replaced, {});
  Ints sources;
  Ints indices;
  Ints factors;
  Ints offsets;
  for (const Term& term : terms) {
    if (!term.shape.empty() && !std::ranges::contains(node.inputs, term.shape)) node.inputs.push_back(term.shape);
    sources.push_back(term.shape.empty() ? -1 : std::ranges::find(node.inputs, term.shape) - node.inputs.begin());
    indices.push_back(term.index);
    factors.push_back(term.factor);
    offsets.push_back(term.offset);
  }
  node.attributes = {{"sources", {sources}}, {"indices", {indices}}, {"factors", {factors}}, {"offsets", {offsets}}};
  return node;
}

void join_size_lists(Graph& graph, const GraphView& view) {
  for (Node& node : graph.nodes) {
    if (!node.is("Concat") || view.element_type(node.outputs[0]) != ElementType::kInt64) continue;
    if (const Terms terms = terms_of(view, node.outputs[0], 0)) node = sizes_node(node, *terms);
  }
}

}  // namespace

void add_size_list_pass(Registry& ops) { ops.add(Pass(join_size_lists)); }

}  // namespace rushlight::fast
