// Finds attention, whether a file names it or spells it out.
#include "fast/rewrite/patterns.h"

namespace rushlight::fast {
namespace {

using enum SpelledAttention::Input;

// Walks back from the last MatMul of an attention, and collects its nodes and inputs.
class Recognizer {
 public:
  explicit Recognizer(const GraphView& graph) : graph_(graph) {}

  std::optional<Patch> operator()(const Node& last) {
    chain_.push_back(&last);
    inputs_[kValues] = last.inputs[1];
    const Node* softmax = follow_softmax(last.inputs[0]);
    if (!softmax || last.opset < 7 || graph_.element_type(last.inputs[1]) != ElementType::kFloat) return std::nullopt;
    std::string scores = softmax->inputs[0];
    if (!is_last_axis(graph_, scores, softmax->attr<int64_t>("axis")) && graph_.shape(scores).rank())
      return std::nullopt;
    if (const Node* sum = follow(scores, "Add")) {
      const size_t side = leads_to_product(sum->inputs[0]) ? 0 : 1;
      scores = sum->inputs[side];
      inputs_[kBias] = sum->inputs[1 - side];
    }
    const Node* product = follow(without(without(scores, "Div", kScoreDivisor), "Mul", kScoreFactor), "MatMul");
    if (!product) return std::nullopt;
    inputs_[kQuery] = without(product->inputs[0], "Mul", kQueryFactor);
    inputs_[kKeys] = without(product->inputs[1], "Mul", kKeyFactor);
    for (const auto role : {kKeys, kValues}) follow_widening(inputs_[role]);
    follow_repeated_heads();

    Node fused = fused_node("Attention", last, inputs_, SpelledAttention{softmax->attr<int64_t>("axis"), nan_to_zero_});
    std::vector<Node> original;
    for (const Node* node : chain_ | std::views::reverse) original.push_back(*node);
    attach_original(fused, std::move(original), graph_);
    return Patch::replace_with(std::move(fused));
  }

 private:
  const Node* follow(const std::string& value, std::string_view op) {
    const Node* node = graph_.sole_producer(value, op);
    if (node) chain_.push_back(node);
    return node;
  }

  void follow_widening(std::string& value) {
    const Node* cast = graph_.sole_producer(value, "Cast");
    if (cast && is_half(graph_.element_type(cast->inputs[0])) && graph_.element_type(value) == ElementType::kFloat)
      value = follow(value, "Cast")->inputs[0];
  }

  // Heads that share their keys and values are spelled Reshape(Expand(Unsqueeze(x))), where the Reshape would copy.
  void follow_repeated_heads() {
    const auto merge_of_repeats = [&](const std::string& value) -> const Node* {
      const Node* merge = graph_.sole_producer(value, "Reshape");
      const Node* repeat = merge && merge->has_input(1) ? graph_.producer(merge->inputs[0]) : nullptr;
      const Node* source = repeat && repeat->is("Expand") ? graph_.producer(repeat->inputs[0]) : nullptr;
      return source && source->is("Unsqueeze") ? merge : nullptr;
    };
    const Node* transpose = graph_.sole_producer(inputs_[kKeys], "Transpose");
    if (!transpose || transpose->attr<Ints>("perm", {}) != Ints{0, 1, 3, 2} || !graph_.target().device.is_cpu()) return;
    const Node* keys = merge_of_repeats(transpose->inputs[0]);
    const Node* values = merge_of_repeats(inputs_[kValues]);
    if (!keys || !values) return;
    chain_.insert(chain_.end(), {transpose, keys, values});
    std::tie(inputs_[kKeys], inputs_[kKeyShape]) = std::tie(keys->inputs[0], keys->inputs[1]);
    std::tie(inputs_[kValues], inputs_[kValueShape]) = std::tie(values->inputs[0], values->inputs[1]);
  }

  // PyTorch writes Where(IsNaN(weights), 0, weights) after the Softmax.
  const Node* follow_softmax(const std::string& value) {
    const Node* where = follow(value, "Where");
    if (!where) return follow(value, "Softmax");
    const std::string& weights = where->inputs[2];
    const Node* test = follow(where->inputs[0], "IsNaN");
    const Tensor* fill = float_constant(graph_, where->inputs[1]);
    const Node* softmax = graph_.producer(weights);
    nan_to_zero_ = fill && fill->dim() <= 1 && fill->numel() == 1 && *floats(*fill) == 0;
    if (!nan_to_zero_ || !test || test->inputs[0] != weights || graph_.uses(weights) != 2 || !softmax ||
        !softmax->is("Softmax"))
      return nullptr;
    chain_.push_back(softmax);
    return softmax;
  }

  // Constant, or computed from a root as 1 / sqrt(size) is. The kernel checks that it is one number.
  bool looks_like_a_scale(const std::string& value, int depth = 2) const {
    if (const Tensor* constant = float_constant(graph_, value)) return constant->numel() == 1;
    const Node* node = graph_.producer(value);
    return node && (node->is("Sqrt") || (depth > 0 && (node->is("Div") || node->is("Cast")) &&
                                         looks_like_a_scale(node->inputs.back(), depth - 1)));
  }

  // If `value` is something times, or divided by, a scale: that something.
  std::string without(const std::string& value, std::string_view op, SpelledAttention::Input role) {
    const Node* node = graph_.sole_producer(value, op);
    if (!node) return value;
    const size_t side = looks_like_a_scale(node->inputs[1]) || op == "Div" ? 1 : 0;
    if (!looks_like_a_scale(node->inputs[side])) return value;
    chain_.push_back(node);
    inputs_[role] = node->inputs[side];
    return node->inputs[1 - side];
  }

  bool leads_to_product(const std::string& value) const {
    const Node* node = graph_.producer(value);
    if (!node || !(node->is("Mul") || node->is("Div"))) return node && node->is("MatMul");
    return graph_.sole_producer(node->inputs[0], "MatMul") || graph_.sole_producer(node->inputs[1], "MatMul");
  }

  const GraphView& graph_;
  std::vector<const Node*> chain_;  // Last to first.
  Names inputs_ = Names(kInputs);
  bool nan_to_zero_ = false;
};

std::optional<Patch> lower_attention(const Node& node, const GraphView& graph) {
  const auto is_float_input = [&](size_t index) {
    return graph.element_type(node.inputs[index]) == ElementType::kFloat;
  };
  if (node.has_output(3) || !is_float_input(0) || !is_float_input(2)) return std::nullopt;
  Node fused = fused_node("StandardAttention", node, node.inputs);
  fused.attributes = node.attributes;
  return Patch::replace_with(std::move(fused));
}

}  // namespace

void add_attention_rules(Registry& ops) {
  add_float_rule(ops,
                 {"recognize_attention", Stage::kRecognize, {"MatMul"}, [](const Node& node, const GraphView& graph) {
                    return Recognizer(graph)(node);
                  }});
  add_float_rule(ops, {"lower_attention", Stage::kLower, {"Attention"}, lower_attention});
}

}  // namespace rushlight::fast
