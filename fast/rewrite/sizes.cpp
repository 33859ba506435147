// Shape arithmetic that is settled at load. An exported decoder has thousands of such nodes, and since its cache is
// longer in each step, it never finds their results remembered.
#include <algorithm>

#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

// What a Shape node gives, with KnownShape::kFree for the sizes that only a run knows.
std::optional<Ints> measured_by(const Node* node, const GraphView& graph) {
  if (!node || !node->is("Shape")) return std::nullopt;
  const std::optional<at::DimVector>& sizes = graph.shape(node->inputs[0]).sizes;
  if (!sizes) return std::nullopt;
  const int64_t rank = std::ssize(*sizes);
  const auto clamped = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t start = clamped(node->attr<int64_t>("start", 0));
  return Ints(sizes->begin() + start, sizes->begin() + std::max(clamped(node->attr("end", rank)), start));
}

std::optional<Patch> if_all_known(const Node& node, const Tensor& sizes) {
  if (std::ranges::contains(to_ints(sizes), KnownShape::kFree)) return std::nullopt;
  return Patch{.constants = {{node.outputs[0], sizes}}};
}

std::optional<Patch> fold_shape(const Node& node, const GraphView& graph) {
  const std::optional<Ints> sizes = measured_by(&node, graph);
  return sizes ? if_all_known(node, int_tensor(*sizes)) : std::nullopt;
}

// A Gather or a Slice may take only the known sizes from a shape.
std::optional<Patch> fold_chosen_sizes(const Node& node, const GraphView& graph) {
  const std::optional<Ints> sizes = measured_by(graph.producer(node.inputs[0]), graph);
  if (!sizes) return std::nullopt;
  std::vector<Value> inputs{int_tensor(*sizes)};
  for (const std::string& name : node.inputs | std::views::drop(1)) {
    if (!name.empty() && !graph.constant(name)) return std::nullopt;
    inputs.push_back(name.empty() ? Value{} : *graph.constant(name));
  }
  try {
    Context context;
    const Kernel kernel = build_kernel(node, {.registry = graph.target().registry});
    return if_all_known(node, run_kernel(kernel, std::move(inputs), 1, context)[0].tensor());
  } catch (const std::exception&) {
    return std::nullopt;  // The node may be in a branch that never runs. If it does run, it fails then.
  }
}

// Whether the value is put together from sizes and from constants that are not negative.
bool holds_only_sizes(const GraphView& graph, const std::string& value, int depth = 4) {
  if (const Tensor* constant = graph.constant_tensor(value))
    return constant->scalar_type() == at::kLong && (*constant >= 0).all().item<bool>();
  const Node* node = graph.producer(value);
  if (!node || depth == 0) return false;
  const auto holds_sizes = [&](const std::string& input) { return holds_only_sizes(graph, input, depth - 1); };
  if (node->is("Concat")) return std::ranges::all_of(node->inputs, holds_sizes);
  const bool moves = node->is("Gather") || node->is("Slice") || node->is("Unsqueeze");
  return node->is("Shape") || (moves && holds_sizes(node->inputs[0]));
}

std::optional<int64_t> length_of_list(const GraphView& graph, const std::string& value) {
  const KnownShape& shape = graph.shape(value);
  return shape.rank() == 1 && shape.size(0) != KnownShape::kFree ? std::optional(shape.size(0)) : std::nullopt;
}

// PyTorch flattens the list of sizes that it gives to Expand, and then turns each -1 in it into 1.
std::optional<Patch> drop_flattening(const Node& node, const GraphView& graph) {
  const Tensor* shape = node.has_input(1) ? graph.constant_tensor(node.inputs[1]) : nullptr;
  const bool flattens = shape && shape->scalar_type() == at::kLong && shape->sizes() == at::IntArrayRef{1} &&
                        to_int(*shape) == -1 && graph.element_type(node.inputs[0]) == ElementType::kInt64;
  if (!flattens || length_of_list(graph, node.inputs[0]).value_or(0) == 0) return std::nullopt;
  return Patch::alias(node.outputs[0], node.inputs[0]);
}

std::optional<Patch> drop_test_for_negative_sizes(const Node& node, const GraphView& graph) {
  const Node* test = graph.producer(node.inputs[0]);
  const std::string& sizes = node.inputs[2];
  if (!test || !test->is("Equal") || test->inputs[0] != sizes || !holds_only_sizes(graph, sizes)) return std::nullopt;
  const std::optional<int64_t> length = length_of_list(graph, sizes);
  const auto is_such_a_list = [&](const std::string& name) {
    return length && graph.constant_tensor(name) && graph.element_type(name) == ElementType::kInt64 &&
           length_of_list(graph, name) == length;
  };
  if (!is_such_a_list(test->inputs[1]) || !is_such_a_list(node.inputs[1]) ||
      (*graph.constant_tensor(test->inputs[1]) >= 0).any().item<bool>())
    return std::nullopt;
  return Patch::alias(node.outputs[0], sizes);
}

}  // namespace

void add_size_rules(Registry& ops) {
  ops.add(Rule{"fold_shape", Stage::kSimplify, {"Shape"}, fold_shape});
  ops.add(Rule{"fold_chosen_sizes", Stage::kSimplify, {"Gather", "Slice"}, fold_chosen_sizes});
  ops.add(Rule{"drop_flattening", Stage::kSimplify, {"Reshape"}, drop_flattening});
  ops.add(Rule{"drop_test_for_negative_sizes", Stage::kSimplify, {"Where"}, drop_test_for_negative_sizes});
}

}  // namespace rushlight::fast
