#include "runtime/graph/rewrite_driver.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <deque>

#include "runtime/graph/prepare.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight {
namespace {

// A node that comes out of this many patches in a row is left as it is.
constexpr int kMaxPatchDepth = 256;

// Folding stops once it has made so many elements, and a few more for each that the model has as a constant.
constexpr int64_t kFoldingBudget = int64_t{1} << 27;
constexpr int64_t kFoldsOfAConstant = 4;

int64_t elements_of(const std::vector<Constant>& constants) {
  int64_t count = 0;
  for (const Constant& constant : constants) count += constant.value.is_tensor() ? constant.value.tensor().numel() : 0;
  return count;
}

// The outputs of a node with subgraphs are the last outputs of each of those.
ElementType declared_by_subgraph(const Node& node, size_t index) {
  const std::vector<const Graph*> graphs = node.subgraphs();
  const size_t from_back = node.outputs.size() - index;
  if (graphs.empty() || graphs[0]->outputs.size() < from_back) return ElementType::kUndefined;
  const Type& type = graphs[0]->outputs[graphs[0]->outputs.size() - from_back].type;
  return type.kind == Type::Kind::kTensor ? type.element : ElementType::kUndefined;
}

// The element type of a node's output, where its schema or its attributes settle it.
ElementType output_type(const Node& node, size_t index, const GraphView& graph) {
  if (const Operator* op = graph.target().registry->find(node); op && op->output_type)
    return op->output_type(node, index, graph);
  for (const char* key : {"to", "dtype", "output_dtype"}) {
    const auto found = node.attributes.find(key);
    const auto* number = found == node.attributes.end() ? nullptr : std::get_if<int64_t>(&found->second.value);
    if (number && *number > 0 && index == 0) return element_type_from_number(*number);
  }
  const Schema* schema = find_schema(node);
  const Schema::Parameter* output = schema ? schema->output(index) : nullptr;
  if (!output) return ElementType::kUndefined;
  if (!output->homogeneous) return declared_by_subgraph(node, index);
  for (size_t i = 0; i < node.inputs.size() - node.captures; ++i) {
    if (schema->input(i)->type_variable != output->type_variable) continue;
    if (const ElementType type = graph.element_type(node.inputs[i]); type != ElementType::kUndefined) return type;
  }
  constexpr std::string_view kPrefix = "tensor(";
  if (output->allowed_types.size() != 1 || !output->allowed_types[0].starts_with(kPrefix))
    return ElementType::kUndefined;
  const std::string_view type = output->allowed_types[0];
  return element_type_from_name(type.substr(kPrefix.size(), type.size() - kPrefix.size() - 1))
      .value_or(ElementType::kUndefined);
}

KnownShape output_shape(const Operator& op, const Node& node, size_t index, const GraphView& graph) {
  try {
    return op.output_shape(node, index, graph);
  } catch (const Error&) {
    return {};  // The node may be in a branch that never runs. If it does run, it fails then.
  }
}

// What `check_type` holds an input to. Some exporters write -1 or 0 for a size that is free.
KnownShape checked_shape(const Type& declared) {
  if (declared.kind != Type::Kind::kTensor || !declared.shape) return {};
  at::DimVector sizes;
  for (const Dimension& axis : *declared.shape) sizes.push_back(axis.size > 0 ? *axis.size : KnownShape::kFree);
  return {sizes};
}

// One pass over a graph, from its first node to its last.
class Sweep final : public GraphView {
 public:
  // With no stage, the sweep runs the passes.
  Sweep(Graph& graph, const Target& target, std::optional<Stage> stage, Sweep* outer = nullptr)
      : graph_(graph), target_(target), stage_(stage), outer_(outer), budget_(outer ? outer->budget_ : own_budget_) {
    budget_ += kFoldsOfAConstant * elements_of(graph.initializers);
    for (const Rule& rule : target.registry->rules()) {
      if (rule.stage == stage) rules_.push_back(&rule);
    }
  }

  // Returns whether any rule applied.
  bool run() {
    values_.reserve(graph_.nodes.size() + graph_.initializers.size());
    for (const ValueInfo& input : graph_.inputs) {
      if (input.type.kind == Type::Kind::kTensor) edit(input.name).type = input.type.element;
      edit(input.name).is_input = true;
      if (!outer_) edit(input.name).shape = checked_shape(input.type);
    }
    for (const ValueInfo& output : graph_.outputs) ++edit(output.name).uses;
    for (const Node& node : graph_.nodes) count_uses(node);
    for (Constant& initializer : std::exchange(graph_.initializers, {})) define(std::move(initializer));
    for (Node& node : graph_.nodes) visit(std::move(node), 0);
    graph_.nodes.clear();

    for (ValueInfo& output : graph_.outputs) resolve(output.name);
    for (std::optional<Node>& node : nodes_) {
      if (node) graph_.nodes.push_back(stage_ ? std::move(*node) : *node);
    }
    for (const std::string& name : constants_) {
      if (const Value& value = edit(name).constant; !value.is_none()) graph_.initializers.push_back({name, value});
    }
    prune(graph_);
    if (stage_) return has_patched_;
    for (const Pass& pass : target_.registry->passes()) pass(graph_, *this);
    prune(graph_);
    return has_patched_;
  }

  const Target& target() const override { return target_; }
  size_t uses(const std::string& value) const override { return facts(value).uses; }
  ElementType element_type(const std::string& value) const override { return facts(value).type; }
  const Node* producer(const std::string& value) const override {
    const std::optional<Node>* node = facts(value).producer;
    return node && *node && !(hides_users_nodes_ && facts(value).is_users) ? &**node : nullptr;
  }
  const Value* constant(const std::string& value) const override {
    const Facts& found = facts(value);
    return found.constant.is_none() || found.is_input ? nullptr : &found.constant;
  }
  const KnownShape& shape(const std::string& value) const override {
    const Facts& found = facts(value);
    if (found.captured) return outer_->shape(*found.captured);
    if (found.producer) infer_shapes();
    return found.shape;
  }
  std::string fresh_name(const std::string& hint) const override {
    std::string name;
    while (name.empty() || values_.contains(name)) name = text("{}~{}", hint, ++fresh_names_);
    return name;
  }

 private:
  struct Facts {
    std::optional<Node>* producer = nullptr;
    Value constant;
    std::string alias;
    size_t uses = 0;
    ElementType type = ElementType::kUndefined;
    KnownShape shape;
    const std::string* captured = nullptr;  // Its name in the outer graph.
    bool is_input = false;
    bool is_users = false;
  };

  const Facts& facts(const std::string& name) const {
    static const Facts kNothing;
    const auto found = values_.find(name);
    return found == values_.end() || name.empty() ? kNothing : *found->second;
  }

  Facts& edit(const std::string& name) {
    Facts*& found = values_[name];
    if (!found) found = &facts_.emplace_back();
    return *found;
  }

  // Only on demand, so that a sweep whose rules ask for no shape costs nothing more.
  void infer_shapes() const {
    if (std::exchange(is_inferring_, true)) return;
    for (; inferred_ < nodes_.size(); ++inferred_) {
      const std::optional<Node>& node = nodes_[inferred_];
      const Operator* op = node ? target_.registry->find(*node) : nullptr;
      for (size_t i = 0; op && op->output_shape && i < node->outputs.size(); ++i) {
        if (node->has_output(i)) values_.at(node->outputs[i])->shape = output_shape(*op, *node, i, *this);
      }
    }
    is_inferring_ = false;
  }

  void resolve(std::string& name) const {
    if (const std::string& alias = facts(name).alias; !alias.empty()) name = alias;
  }

  void count_uses(const Node& node) {
    for (const std::string& input : node.inputs) ++edit(input).uses;
    for (const std::string& output : node.outputs) edit(output);
  }

  void define(Constant constant) {
    Facts& value = edit(constant.name);
    value.type = constant.value.element_type();
    if (value.type != ElementType::kUndefined && !value.is_input) value.shape = {at::DimVector(constant.value.shape())};
    if (value.constant.is_none()) constants_.push_back(std::move(constant.name));
    value.constant = std::move(constant.value);
  }

  // Takes back one use of each name, and removes what is left without a reader.
  void release(Names names) {
    while (!names.empty()) {
      Facts& value = edit(names.back());
      names.pop_back();
      if (--value.uses > 0) continue;
      value.constant = {};
      std::optional<Node>* node = value.producer;
      if (!node || !*node) continue;
      if (std::ranges::any_of((*node)->outputs, [&](const std::string& output) { return uses(output) > 0; })) continue;
      std::ranges::move((*node)->inputs, std::back_inserter(names));
      node->reset();
    }
  }

  void visit(Node node, int depth) {
    for (std::string& input : node.inputs) resolve(input);
    const std::string op = node.qualified_op();
    for (const Rule* rule : rules_) {
      if (depth == kMaxPatchDepth) break;
      const bool may_fold = rule->on.empty() && stage_ == Stage::kSimplify;
      if (may_fold && budget_ < 0 && !node.inputs.empty()) continue;
      if (!rule->on.empty() && std::ranges::find(rule->on, op) == rule->on.end()) continue;
      const auto is_users = [&](const Node& other) { return target_.registry->is_users(other); };
      hides_users_nodes_ = rule->is_built_in && stage_ != Stage::kRequired;
      // A rule for every node, as folding is, assumes nothing of what the node means.
      if (hides_users_nodes_ && !rule->on.empty() && is_users(node)) continue;
      std::optional<Patch> patch = in_context([&] { return node.label(); }, [&] { return rule->propose(node, *this); });
      if (!patch || (hides_users_nodes_ && std::ranges::any_of(patch->nodes, is_users))) continue;
      if (may_fold) budget_ += (node.inputs.empty() ? kFoldsOfAConstant : -1) * elements_of(patch->constants);
      apply(std::move(*patch), std::move(node), depth);
      return;
    }
    in_context([&] { return node.label(); }, [&] { keep(node); });
  }

  void apply(Patch patch, Node replaced, int depth) {
    has_patched_ = true;
    for (Constant& constant : patch.constants) define(std::move(constant));
    for (const Node& node : patch.nodes) count_uses(node);
    for (auto& [from, to] : patch.aliases) {
      resolve(to);
      edit(to).uses += std::exchange(edit(from).uses, 0);
      edit(from).alias = to;
    }
    release(std::move(replaced.inputs));
    replaced = {};  // Weights in its attributes go before the next patch makes more.
    for (Node& node : patch.nodes) visit(std::move(node), depth + 1);
  }

  void keep(Node& node) {
    const Operator* op = target_.registry->find(node);
    if (!op || op->rewrites_subgraphs) {
      for (Graph* subgraph : node.subgraphs()) rewrite_subgraph(*subgraph, node);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) edit(node.outputs[i]).type = output_type(node, i, *this);
    std::optional<Node>& kept = nodes_.emplace_back(std::move(node));
    for (const std::string& output : kept->outputs) {
      if (output.empty()) continue;
      Facts& value = edit(output);
      value.producer = &kept;
      value.is_users = op && !op->is_built_in;
    }
  }

  void rewrite_subgraph(Graph& subgraph, const Node& owner) {
    Sweep inner(subgraph, target_, stage_, this);
    for (size_t i = 1; i <= owner.captures; ++i) {
      const std::string& captured = owner.inputs[owner.inputs.size() - i];
      ValueInfo& input = subgraph.inputs[subgraph.inputs.size() - i];
      input.type = {.kind = Type::Kind::kTensor, .element = element_type(captured)};
      inner.edit(input.name).captured = &captured;
    }
    has_patched_ |= inner.run();
    if (stage_ == Stage::kSimplify) subgraph.outline = outline_of(subgraph);
  }

  Graph& graph_;
  const Target& target_;
  std::optional<Stage> stage_;
  const Sweep* outer_;
  int64_t own_budget_ = kFoldingBudget;
  int64_t& budget_;
  std::vector<const Rule*> rules_;
  std::deque<Facts> facts_;  // In the order of the graph, in which they are mostly read.
  absl::flat_hash_map<std::string, Facts*> values_;
  std::deque<std::optional<Node>> nodes_;
  Names constants_;
  mutable size_t fresh_names_ = 0;
  mutable size_t inferred_ = 0;  // The outputs of so many of the nodes have their shapes.
  mutable bool is_inferring_ = false;
  bool hides_users_nodes_ = false;
  bool has_patched_ = false;
};

}  // namespace

void rewrite(Graph& graph, const Target& target, Stage stage) { Sweep(graph, target, stage).run(); }

void optimize(Graph& graph, const Target& target) {
  rewrite(graph, target, Stage::kSimplify);
  // Each of these leaves new constants, on which more can be folded.
  for (const Stage stage : {Stage::kWiden, Stage::kNarrow}) {
    if (Sweep(graph, target, stage).run()) rewrite(graph, target, Stage::kSimplify);
  }
  for (const Stage stage : {Stage::kRecognize, Stage::kLower, Stage::kFuse}) rewrite(graph, target, stage);
  Sweep(graph, target, std::nullopt).run();
}

}  // namespace rushlight
