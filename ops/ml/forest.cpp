#include "ops/ml/forest.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace rushlight::ops::ml {
namespace {

using Test = TreeNode::Test;

// Every test becomes `column <= threshold`. A column is a feature, with what its tests need done beforehand.
struct Column {
  int64_t feature = 0;
  bool missing_passes = false;
  bool tests_membership = false;  // The column is then 0 for a member, and 1 otherwise.
  Doubles members;

  auto operator<=>(const Column&) const = default;

  template <class Real>
  Real read(Real value) const {
    if (std::isnan(value)) return missing_passes ? -std::numeric_limits<Real>::infinity() : value;
    if (!tests_membership) return value;
    return std::ranges::binary_search(members, static_cast<double>(value)) ? 0 : 1;
  }
};

// A row goes on to `next` if it passes, and to `next + 1` if not. A leaf fails every row, and leads to itself.
template <class Real>
struct Branch {
  Real threshold;
  uint32_t column;
  uint32_t next;
};

struct Tree {
  uint32_t root;
  uint32_t depth;
};

// Rows that walk a tree together. Their loads overlap, where a single walk would wait on each.
constexpr size_t kLanes = 8;
// Rows whose columns are prepared together, and that share each tree while it is in cache.
constexpr int64_t kBlockRows = 256;
constexpr int64_t kBlockBytes = int64_t{128} << 10;

// The largest value of the type that is not above `threshold`, or with `strict` is below it. NaN if there is none.
template <class Real>
Real bound_below(double threshold, bool strict) {
  constexpr Real kLowest = -std::numeric_limits<Real>::infinity();
  const auto nearest = static_cast<Real>(threshold);
  if (strict ? nearest < threshold : nearest <= threshold) return nearest;
  return nearest == kLowest ? std::numeric_limits<Real>::quiet_NaN() : std::nextafter(nearest, kLowest);
}

}  // namespace

struct Forest::Tables {
  std::vector<Column> columns;
  std::tuple<std::vector<Branch<float>>, std::vector<Branch<double>>> branches;
  std::vector<Tree> trees;
  std::vector<uint32_t> first_vote{0};  // For each branch, and one past the last.
  std::vector<TreeNode::Vote> votes;
  int64_t targets = 0;
  int64_t features = 0;
  Aggregate aggregate = Aggregate::kSum;

  // Lays one tree out level by level, so that the two children of a node are neighbours.
  void add_tree(const std::vector<TreeNode>& nodes, size_t root, std::map<Column, uint32_t>& known) {
    const auto base = static_cast<uint32_t>(first_vote.size() - 1);
    std::vector<std::pair<size_t, uint32_t>> queue{{root, 0}};
    for (uint32_t i = 0; i < queue.size(); ++i) {
      const auto [index, depth] = queue[i];
      require(index < nodes.size(), "a tree refers to node {}, which does not exist", index);
      require(depth <= nodes.size() && base + queue.size() <= 64 * nodes.size() + 65536, "the nodes do not form trees");
      const TreeNode& node = nodes[index];
      if (node.test == Test::kLeaf) {
        add_branch(std::numeric_limits<double>::quiet_NaN(), false, 0, base + i - 1);
        for (const TreeNode::Vote& vote : node.votes)
          require(vote.target >= 0 && vote.target < targets, "target {} is out of range", vote.target);
        votes.insert(votes.end(), node.votes.begin(), node.votes.end());
      } else {
        const bool inverted = add_test(node, base + static_cast<uint32_t>(queue.size()), known);
        queue.emplace_back(inverted ? node.if_false : node.if_true, depth + 1);
        queue.emplace_back(inverted ? node.if_true : node.if_false, depth + 1);
      }
      first_vote.push_back(static_cast<uint32_t>(votes.size()));
    }
    trees.push_back({base, queue.back().second});
  }

  // Returns whether passing the branch means that the node's own test is false.
  bool add_test(const TreeNode& node, uint32_t next, std::map<Column, uint32_t>& known) {
    require(node.feature >= 0 && node.feature < INT32_MAX, "feature {} is out of range", node.feature);
    features = std::max(features, node.feature + 1);
    const bool inverted =
        node.test == Test::kGreater || node.test == Test::kGreaterEqual || node.test == Test::kNotEqual;
    // NaN is unequal to everything, so it passes that test whatever the node says.
    Column column{node.feature, (node.missing_is_true || node.test == Test::kNotEqual) != inverted,
                  node.test >= Test::kEqual};
    if (column.tests_membership) column.members = node.test == Test::kMember ? node.members : Doubles{node.threshold};
    std::erase_if(column.members, [](double member) { return std::isnan(member); });
    std::ranges::sort(column.members);
    const auto [entry, is_new] = known.emplace(column, columns.size());
    if (is_new) columns.push_back(column);
    add_branch(column.tests_membership ? 0 : node.threshold,
               node.test == Test::kLess || node.test == Test::kGreaterEqual, entry->second, next);
    return inverted;
  }

  void add_branch(double threshold, bool strict, uint32_t column, uint32_t next) {
    std::get<0>(branches).push_back(
        {bound_below<float>(threshold, strict), column * static_cast<uint32_t>(kLanes), next});
    std::get<1>(branches).push_back(
        {bound_below<double>(threshold, strict), column * static_cast<uint32_t>(kLanes), next});
  }

  // `lanes` is [columns, kLanes].
  template <class Real>
  std::array<uint32_t, kLanes> walk(const Tree& tree, const Real* lanes) const {
    constexpr uint32_t kLevelsBetweenChecks = 12;
    const Branch<Real>* table = std::get<std::vector<Branch<Real>>>(branches).data();
    std::array<uint32_t, kLanes> at{};
    at.fill(tree.root);
    for (uint32_t level = 0; level < tree.depth;) {
      for (const uint32_t stop = std::min(level + kLevelsBetweenChecks, tree.depth); level < stop; ++level) {
#pragma GCC unroll 8
        for (size_t lane = 0; lane < kLanes; ++lane) {
          const Branch<Real>& branch = table[at[lane]];
          at[lane] = branch.next + static_cast<uint32_t>(!((lanes + lane)[branch.column] <= branch.threshold));
        }
      }
      if (level < tree.depth && std::ranges::all_of(at, [&](uint32_t node) { return table[node].next + 1 == node; }))
        break;
    }
    return at;
  }

  void count_votes(uint32_t leaf, double* scores) const {
    for (uint32_t i = first_vote[leaf]; i < first_vote[leaf + 1]; ++i) {
      double& score = scores[votes[i].target];
      if (aggregate <= Aggregate::kSum) [[likely]] {
        score += votes[i].weight;
      } else {
        score = aggregate == Aggregate::kMin ? std::fmin(score, votes[i].weight) : std::fmax(score, votes[i].weight);
      }
    }
  }

  template <class Real>
  void score_block(const Real* x, size_t width, size_t rows, double* scores, std::vector<Real>& prepared) const {
    const size_t group_size = std::max<size_t>(columns.size(), 1) * kLanes;
    prepared.resize((rows + kLanes - 1) / kLanes * group_size);
    for (size_t row = 0; row < rows; ++row) {
      Real* out = &prepared[row / kLanes * group_size + row % kLanes];
      for (size_t i = 0; i < columns.size(); ++i)
        out[i * kLanes] = columns[i].read(x[row * width + static_cast<size_t>(columns[i].feature)]);
    }
    for (const Tree& tree : trees) {
      for (size_t row = 0; row < rows; row += kLanes) {
        const auto leaves = walk(tree, &prepared[row / kLanes * group_size]);
        for (size_t lane = 0; lane < std::min(kLanes, rows - row); ++lane)
          count_votes(leaves[lane], scores + (row + lane) * static_cast<size_t>(targets));
      }
    }
  }

  template <class Real>
  void score(const Tensor& x, const Tensor& scores) const {
    const int64_t width = x.size(1);
    const int64_t block = std::clamp<int64_t>(
        kBlockBytes / static_cast<int64_t>(sizeof(Real) * (columns.size() + 1)) / kLanes * kLanes, kLanes, kBlockRows);
    const int64_t rows_per_thread = std::max<int64_t>(kLanes, 2000 / (std::ssize(trees) + 1));
    at::parallel_for(0, x.size(0), rows_per_thread, [&](int64_t begin, int64_t end) {
      std::vector<Real> prepared;
      for (; begin < end; begin += block) {
        score_block(x.const_data_ptr<Real>() + begin * width, static_cast<size_t>(width),
                    static_cast<size_t>(std::min(block, end - begin)), scores.data_ptr<double>() + begin * targets,
                    prepared);
      }
    });
  }
};

Forest::Forest(const std::vector<TreeNode>& nodes, const std::vector<size_t>& roots, int64_t targets,
               Aggregate aggregate) {
  require(targets > 0, "the number of targets must be positive");
  auto tables = std::make_shared<Tables>();
  tables->targets = targets;
  tables->aggregate = aggregate;
  std::map<Column, uint32_t> known;
  for (const size_t root : roots) tables->add_tree(nodes, root, known);
  tables_ = std::move(tables);
}

Tensor Forest::operator()(const Tensor& x) const {
  require(x.dim() == 1 || x.dim() == 2, "the input must have rank 1 or 2");
  require(x.size(-1) >= tables_->features, "the trees read {} features, but the input has {}", tables_->features,
          x.size(-1));
  const bool is_narrow = x.scalar_type() == at::kFloat || x.scalar_type() == at::kHalf;
  const Tensor rows =
      (x.dim() == 1 ? x.unsqueeze(0) : x).detach().to(at::kCPU, is_narrow ? at::kFloat : at::kDouble).contiguous();
  // A minimum or maximum starts as NaN, which any vote replaces.
  const bool sums = tables_->aggregate <= Aggregate::kSum;
  const Tensor scores =
      at::full({rows.size(0), tables_->targets}, sums ? 0 : std::numeric_limits<double>::quiet_NaN(), at::kDouble);
  is_narrow ? tables_->score<float>(rows, scores) : tables_->score<double>(rows, scores);
  if (tables_->aggregate == Aggregate::kAverage) return scores / std::max<int64_t>(std::ssize(tables_->trees), 1);
  return sums ? scores : scores.masked_fill(scores.isnan(), 0);
}

}  // namespace rushlight::ops::ml
