// ai.onnx.ml: the three tree ensemble operators, read into one Forest.
#include <algorithm>
#include <cmath>
#include <map>

#include "ops/families.h"
#include "ops/ml/common.h"
#include "ops/ml/forest.h"

namespace rushlight::ops {
namespace {

using namespace ml;

// Reads attributes that are the columns of one table.
class Table {
 public:
  Table(const Node& node, size_t rows) : node_(node), rows_(rows) {}

  Ints integers(const std::string& key) const { return checked(node_.attr<Ints>(key, {}), key); }
  Ints flags(const std::string& key) const { return node_.attr<Ints>(key, {}).empty() ? Ints(rows_) : integers(key); }
  Doubles reals(const std::string& key) const {
    return checked(to_doubles(numbers_attr(node_, {key + "_as_tensor", key})), key);
  }

 private:
  template <class List>
  List checked(List list, const std::string& key) const {
    require(list.size() == rows_, "'{}' has {} elements, not {}", key, list.size(), rows_);
    return list;
  }

  const Node& node_;
  size_t rows_;
};

TreeNode::Test test_named(const std::string& name) {
  static const Names kNames{"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"};
  if (name == "LEAF") return TreeNode::Test::kLeaf;
  const auto found = std::ranges::find(kNames, name);
  require(found != kNames.end(), "'{}' is not a node mode", name);
  return static_cast<TreeNode::Test>(found - kNames.begin());
}

// The older operators name a node by its tree and its number there. `prefix` is "class" or "target".
Forest read_numbered_trees(const Node& node, const std::string& prefix, const Ints& vote_targets, int64_t targets,
                           Aggregate aggregate) {
  const auto& modes = node.attr<Names>("nodes_modes");
  const Table table(node, modes.size());
  const Ints trees = table.integers("nodes_treeids");
  const Ints numbers = table.integers("nodes_nodeids");
  using Key = std::pair<int64_t, int64_t>;
  std::vector<std::pair<Key, size_t>> positions;
  for (size_t i = 0; i < modes.size(); ++i) positions.push_back({{trees[i], numbers[i]}, i});
  std::ranges::sort(positions);
  const auto key_of = [](const auto& entry) { return entry.first; };
  require(std::ranges::adjacent_find(positions, {}, key_of) == positions.end(), "a tree has two nodes with one number");
  const auto position_of = [&](int64_t tree, int64_t number) {
    const auto found = std::ranges::lower_bound(positions, Key{tree, number}, {}, key_of);
    require(found != positions.end() && found->first == Key{tree, number}, "tree {} has no node {}", tree, number);
    return found->second;
  };

  const Ints features = table.integers("nodes_featureids");
  const Ints if_true = table.integers("nodes_truenodeids");
  const Ints if_false = table.integers("nodes_falsenodeids");
  const Ints missing_is_true = table.flags("nodes_missing_value_tracks_true");
  const Doubles thresholds = table.reals("nodes_values");
  std::vector<TreeNode> nodes(modes.size());
  std::vector<bool> is_child(modes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    nodes[i] = {test_named(modes[i]), missing_is_true[i] != 0, features[i], thresholds[i]};
    if (nodes[i].test == TreeNode::Test::kLeaf) continue;
    is_child[nodes[i].if_true = position_of(trees[i], if_true[i])] = true;
    is_child[nodes[i].if_false = position_of(trees[i], if_false[i])] = true;
  }

  const Table votes(node, vote_targets.size());
  const Ints vote_trees = votes.integers(prefix + "_treeids");
  const Ints vote_nodes = votes.integers(prefix + "_nodeids");
  const Doubles weights = votes.reals(prefix + "_weights");
  for (size_t i = 0; i < weights.size(); ++i)
    nodes[position_of(vote_trees[i], vote_nodes[i])].votes.push_back({vote_targets[i], weights[i]});

  std::map<int64_t, size_t> root_of;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!is_child[i]) root_of.emplace(trees[i], i);
  }
  for (const int64_t tree : trees) require(root_of.contains(tree), "tree {} has no root", tree);
  std::vector<size_t> roots;
  for (const auto& [tree, root] : root_of) roots.push_back(root);
  return {nodes, roots, targets, aggregate};
}

Tensor base_values(const Node& node) { return numbers_attr(node, {"base_values_as_tensor", "base_values"}); }

Tensor plus(const Tensor& scores, const Tensor& base) { return base.numel() == 0 ? scores : scores + base; }

Kernel tree_ensemble_regressor(const Node& node) {
  const auto aggregate = static_cast<Aggregate>(node.choice("aggregate_function", {"AVERAGE", "SUM", "MIN", "MAX"}));
  return [forest = read_numbered_trees(node, "target", node.attr<Ints>("target_ids"),
                                       node.attr<int64_t>("n_targets", 1), aggregate),
          base = base_values(node), transform = post_transform_of(node)](const Tensor& x, Context& context) {
    return as_declared(transform_scores(plus(forest(x), base), transform), context);
  };
}

// The first class with the highest probability. Votes such as 1/10 are stored as floats, each up to 2^-24 of itself
// off, so the sums of an even vote may differ by twice that. Twice as much again counts as even.
Tensor first_likeliest(const Tensor& probabilities) {
  constexpr double kEven = 0x1p-22;
  const Tensor highest = probabilities.amax(1, true);
  return probabilities.clamp_max(highest - highest.abs() * kEven).argmax(1);
}

Kernel tree_ensemble_classifier(const Node& node) {
  const Value labels = labels_of(node);
  const PostTransform transform = post_transform_of(node);
  Ints classes = node.attr<Ints>("class_ids");
  Tensor base = base_values(node);
  // With two labels and votes for only one class, the sum is the score of the second label: a probability
  // if no weight is negative and no transform makes one, and a margin otherwise.
  const bool is_binary =
      labels.shape()[0] == 2 && !classes.empty() && std::ranges::count(classes, classes[0]) == std::ssize(classes);
  const bool is_probability =
      (transform == PostTransform::kNone || transform == PostTransform::kProbit) &&
      (numbers_attr(node, {"class_weights_as_tensor", "class_weights"}) >= 0).all().item<bool>();
  const bool has_rounded_votes = is_probability && !node.attributes.contains("class_weights_as_tensor");
  if (is_binary && base.numel() == 2) base = base[classes[0] == 0 ? 0 : 1];
  if (is_binary) std::ranges::fill(classes, 0);
  return [=, forest = read_numbered_trees(node, "class", classes, is_binary ? 1 : labels.shape()[0], Aggregate::kSum)](
             const Tensor& x, Context& context) {
    Tensor scores = plus(forest(x), base);
    if (is_binary) scores = at::cat({is_probability ? 1 - scores : -scores, scores}, 1);
    const Tensor winners = has_rounded_votes ? first_likeliest(scores) : scores.argmax(1);
    return std::tuple(pick(labels, winners), as_declared(transform_scores(scores, transform), context));
  };
}

int64_t bounded_attr(const Node& node, std::string_view key, int64_t highest) {
  const auto value = node.attr<int64_t>(key);
  require(value >= 0 && value <= highest, "'{}' must be from 0 to {}", key, highest);
  return value;
}

// Here the leaves are a table of their own. They follow the inner nodes.
std::vector<TreeNode> read_indexed_nodes(const Node& node) {
  const auto& features = node.attr<Ints>("nodes_featureids");
  const Table table(node, features.size());
  const Doubles modes = table.reals("nodes_modes");
  const Doubles thresholds = table.reals("nodes_splits");
  const Ints missing_is_true = table.flags("nodes_missing_value_tracks_true");
  const auto& leaf_targets = node.attr<Ints>("leaf_targetids");
  const auto children = [&](const std::string& side) {
    Ints positions = table.integers("nodes_" + side + "nodeids");
    const Ints is_leaf = table.integers("nodes_" + side + "leafs");
    for (size_t i = 0; i < positions.size(); ++i) {
      require(positions[i] >= 0 && positions[i] < std::ssize(is_leaf[i] ? leaf_targets : features),
              "node {} has no child {}", i, positions[i]);
      if (is_leaf[i]) positions[i] += std::ssize(features);
    }
    return std::vector<size_t>(positions.begin(), positions.end());
  };
  const auto if_true = children("true");
  const auto if_false = children("false");
  const Doubles members = to_doubles(numbers_attr(node, {"membership_values"}));
  auto next_member = members.begin();

  std::vector<TreeNode> nodes;
  for (size_t i = 0; i < features.size(); ++i) {
    require(modes[i] >= 0 && modes[i] <= static_cast<double>(TreeNode::Test::kMember), "{} is not a node mode",
            modes[i]);
    const auto test = static_cast<TreeNode::Test>(static_cast<int>(modes[i]));
    nodes.push_back({test, missing_is_true[i] != 0, features[i], thresholds[i], {}, if_true[i], if_false[i]});
    if (test != TreeNode::Test::kMember) continue;
    const auto end = std::find_if(next_member, members.end(), [](double member) { return std::isnan(member); });
    nodes.back().members.assign(next_member, end);
    next_member = end == members.end() ? end : end + 1;
  }
  const Doubles weights = Table(node, leaf_targets.size()).reals("leaf_weights");
  for (size_t i = 0; i < weights.size(); ++i) nodes.push_back({.votes = {{leaf_targets[i], weights[i]}}});
  return nodes;
}

Kernel tree_ensemble(const Node& node) {
  const auto& roots = node.attr<Ints>("tree_roots");
  const Forest forest(read_indexed_nodes(node), {roots.begin(), roots.end()}, node.attr<int64_t>("n_targets", 1),
                      static_cast<Aggregate>(bounded_attr(node, "aggregate_function", 3)));
  return [forest, transform = static_cast<PostTransform>(bounded_attr(node, "post_transform", 4))](const Tensor& x) {
    return convert(transform_scores(forest(x), transform), x.scalar_type()).to(x.device());
  };
}

}  // namespace

void add_ml_tree_ops(Registry& ops) {
  add(ops, "TreeEnsemble", 5, tree_ensemble);
  add(ops, "TreeEnsembleClassifier", 1, tree_ensemble_classifier);
  add(ops, "TreeEnsembleRegressor", 1, tree_ensemble_regressor);
}

}  // namespace rushlight::ops
