// Attention in one kernel, so that the scores never leave the cache.
#include "ops/fast/attention.h"

#include <ATen/ExpandUtils.h>

#include <cmath>

#include "ops/fast/batched.h"
#include "ops/fast/device.h"
#include "ops/fast/patterns.h"

namespace rushlight::ops::fast {
namespace {

constexpr int64_t kScoresAtOnce = 8192;

// softmax(query * keys * scale + bias) * values, where the keys are already transposed. The bias may be undefined.
// The result is undefined if the shapes are not those of attention.
Tensor fused_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& given_bias,
                       float scale, bool nan_to_zero) {
  const int64_t rank = query.dim();
  if (rank < 2 || keys.dim() != rank || values.dim() != rank || query.numel() == 0 || keys.numel() == 0 ||
      values.numel() == 0)
    return {};
  const at::IntArrayRef batch = query.sizes().slice(0, static_cast<size_t>(rank - 2));
  const auto shaped = [&](int64_t rows, int64_t columns) {
    at::DimVector shape(batch);
    shape.append({rows, columns});
    return shape;
  };
  const int64_t length = query.size(-2);
  const int64_t key_count = keys.size(-1);
  const int64_t width = values.size(-1);
  if (keys.size(-2) != query.size(-1) || !at::is_expandable_to(keys.sizes(), shaped(query.size(-1), key_count)))
    return {};
  if (values.size(-2) != key_count || !at::is_expandable_to(values.sizes(), shaped(key_count, width))) return {};
  if (given_bias.defined() && !at::is_expandable_to(given_bias.sizes(), shaped(length, key_count))) return {};

  if (!query.is_cpu()) return device_attention(query, keys, values, given_bias, scale, nan_to_zero);

  Tensor bias = given_bias;
  if (bias.defined() && (bias.dim() == 0 || bias.size(-1) != key_count))
    bias = bias + at::zeros({key_count}, at::kFloat);
  if (bias.defined()) bias = with_dense_rows(bias);
  const Tensor rows = with_dense_rows(query);
  // Heads lie side by side in memory, so that merging them afterwards moves nothing.
  const Tensor y =
      rank == 4 ? allocate({batch[0], length, batch[1], width}).transpose(1, 2) : allocate(shaped(length, width));
  const Matrices all_queries(rows, batch);
  const Matrices all_keys(keys, batch);
  const Matrices all_values(values, batch);
  const Matrices all_biases(bias.defined() ? bias : y, batch);
  const Matrices all_results(y, batch);
  const int64_t block = std::min(std::max<int64_t>(kScoresAtOnce / key_count / 6, 4) * 6, length);
  const int64_t blocks = ceil_div(length, block);

  parallel_ranges(
      element_count(batch) * blocks, (block + 8) * key_count * (width + 32) / 8, [&](int64_t begin, int64_t end) {
        RightOperand key_operand;
        RightOperand value_operand;
        const Tensor scratch = allocate({block, key_count});
        auto* scores = scratch.data_ptr<float>();
        for (int64_t task = begin; task < end; ++task) {
          const int64_t head = task / blocks;
          const int64_t first = task % blocks * block;
          Matrix queries = all_queries[head];
          queries.data += first * queries.row_stride;
          queries.rows = std::min(block, length - first);
          key_operand.use(all_keys[head], length);
          value_operand.use(all_values[head], length);
          key_operand.multiply(queries, scores, key_count);
          const Matrix biases = all_biases[head];
          for (int64_t row = 0; row < queries.rows; ++row) {
            simd::rows().softmax(scores + row * key_count, scores + row * key_count, key_count, scale,
                                 bias.defined() ? biases.data + (first + row) * biases.row_stride : nullptr,
                                 nan_to_zero);
          }
          const Matrix result = all_results[head];
          value_operand.multiply({scores, queries.rows, key_count, key_count, 1},
                                 const_cast<float*>(result.data) + first * result.row_stride, result.row_stride);
        }
      });
  return y;
}

// The inputs of rushlight:Attention.
enum Role : uint8_t { kQuery, kKeys, kValues, kBias, kQueryFactor, kKeyFactor, kScoreFactor, kScoreDivisor, kRoles };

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
    if (const Node* sum = follow(scores, "Add")) {
      const size_t side = leads_to_product(sum->inputs[0]) ? 0 : 1;
      scores = sum->inputs[side];
      inputs_[kBias] = sum->inputs[1 - side];
    }
    const Node* product = follow(without(without(scores, "Div", kScoreDivisor), "Mul", kScoreFactor), "MatMul");
    if (!product) return std::nullopt;
    inputs_[kQuery] = without(product->inputs[0], "Mul", kQueryFactor);
    inputs_[kKeys] = without(product->inputs[1], "Mul", kKeyFactor);

    Node fused = fused_node("Attention", last, inputs_,
                            {{"axis", {softmax->attr<int64_t>("axis")}}, {"nan_to_zero", {int64_t{nan_to_zero_}}}});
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
  std::string without(const std::string& value, std::string_view op, Role role) {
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
  Names inputs_ = Names(kRoles);
  bool nan_to_zero_ = false;
};

Kernel spelled_attention(const Node& node, const Target& target) {
  return or_original(node, target,
                     [axis = node.attr<int64_t>("axis"), nan_to_zero = node.flag("nan_to_zero")](Call& call) {
                       double scale = 1;
                       for (size_t role = 0; role < kRoles; ++role) {
                         const Value& input = call.input(role);
                         if (input.is_none()) continue;
                         if (!is_float(input) ||
                             (role >= kQueryFactor && (input.tensor().numel() != 1 || input.tensor().dim() > 2)))
                           return false;
                         if (role < kQueryFactor) continue;
                         const float factor = *floats(input.tensor());
                         scale = role == kScoreDivisor ? scale / factor : scale * factor;
                       }
                       const Tensor& query = call.input(kQuery).tensor();
                       if ((axis != -1 && axis != query.dim() - 1) || !std::isnormal(static_cast<float>(scale)))
                         return false;
                       const Tensor bias = call.input(kBias).is_none() ? Tensor{} : call.input(kBias).tensor();
                       const Tensor y = fused_attention(query, call.input(kKeys).tensor(), call.input(kValues).tensor(),
                                                        bias, static_cast<float>(scale), nan_to_zero);
                       if (y.defined()) call.set(0, y);
                       return y.defined();
                     })
      .reading_on_host(target.device.is_cpu() ? Positions{}
                                              : Positions{kQueryFactor, kKeyFactor, kScoreFactor, kScoreDivisor});
}

// For the operators that are attention by name. Query heads that share a key head get an axis of their own.
Attended attend_fused(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options) {
  const int64_t heads = key.size(1);
  const auto is_float = [](const Tensor& x) { return !x.defined() || x.scalar_type() == at::kFloat; };
  const bool applies = is_float(query) && is_float(key) && is_float(value) && is_float(options.bias) &&
                       options.softcap <= 0 && heads > 0 && query.size(1) % heads == 0 && value.size(1) == heads;
  if (!applies) return attend(query, key, value, options);
  const bool is_shared = heads != query.size(1);
  const auto grouped = [&](const Tensor& x) {
    if (!is_shared || !x.defined() || x.dim() < 3) return x;
    return x.size(-3) == query.size(1) ? x.unflatten(-3, {heads, -1}) : x.unsqueeze(-3);
  };
  const auto scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))));
  const Tensor y = fused_attention(grouped(query), grouped(key.transpose(2, 3)), grouped(value), grouped(options.bias),
                                   scale, false);
  if (!y.defined()) return attend(query, key, value, options);
  return {is_shared ? y.flatten(1, 2) : y};
}

std::optional<Patch> lower_attention(const Node& node, const GraphView& graph) {
  const auto is_float_input = [&](size_t index) {
    return graph.element_type(node.inputs[index]) == ElementType::kFloat;
  };
  if (node.has_output(3) || !is_float_input(0) || !is_float_input(2)) return std::nullopt;
  return Patch::replace_with(fused_node("StandardAttention", node, node.inputs, node.attributes));
}

}  // namespace

Attend attention_for(const Target& target) {
  return target.plan == PlanKind::kFast && keeps_types(target) ? attend_fused : attend;
}

void add_attention(Registry& ops) {
  add_fused(ops, "Attention", spelled_attention);
  add_fused(ops, "StandardAttention", [](const Node& node) { return attention_kernel(node, attend_fused); });
  add_float_rule(ops,
                 {"recognize_attention", Stage::kRecognize, {"MatMul"}, [](const Node& node, const GraphView& graph) {
                    return Recognizer(graph)(node);
                  }});
  add_float_rule(ops, {"lower_attention", Stage::kLower, {"Attention"}, lower_attention});
}

}  // namespace rushlight::ops::fast
