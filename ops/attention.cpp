#include "ops/attention.h"

#include <algorithm>
#include <cmath>

#include "ops/families.h"
#include "ops/linear_algebra.h"

namespace rushlight::ops {
namespace {

// How far a query sees from its own position. A side without a number is unbounded.
struct Reach {
  std::optional<int64_t> left;
  std::optional<int64_t> right;

  explicit Reach(const Node& node) : left(side(node, "left_window_size")), right(side(node, "right_window_size")) {
    if (node.flag("is_causal")) right = 0;
  }

  static std::optional<int64_t> side(const Node& node, std::string_view key) {
    const auto size = node.attr<int64_t>(key, -1);
    require(size >= -1, "{} must be -1, or else 0 or more", key);
    return size < 0 ? std::nullopt : std::optional(size);
  }
};

// `lengths` counts the valid keys of each batch item in a cache of fixed size, of which the last belong to the queries.
// Without it, the queries follow the `past` keys.
Tensor attention_bias(const Tensor& query, int64_t keys, int64_t past, const Reach& reach, const OptionalTensor& mask,
                      const OptionalTensor& lengths) {
  Tensor bias;
  const auto add = [&](const Tensor& more) { bias = bias.defined() ? bias + more : more; };
  if (mask) {
    const Tensor additive =
        mask->scalar_type() == at::kBool ? mask_to_bias(*mask, query) : convert(*mask, query.scalar_type());
    add(additive.dim() == 0 ? additive : pad_constant(additive, {0, keys - additive.size(-1)}, -kInfinity));
  }
  const Tensor ends = lengths ? lengths->reshape({-1, 1, 1, 1}) : Tensor{};
  if (lengths) add(mask_to_bias(positions(keys, query) < ends, query));
  if (!reach.left && !reach.right) return bias;
  const Tensor in_block = positions(query.size(2), query).unsqueeze(1);
  const Tensor ahead = positions(keys, query) - (lengths ? in_block + (ends - query.size(2)) : in_block + past);
  if (reach.left) add(mask_to_bias(ahead >= -*reach.left, query));
  if (reach.right) add(mask_to_bias(ahead <= *reach.right, query));
  return bias;
}

// How many keys any query may see. Most of a cache of fixed size is unused, but to ask a device would mean waiting.
int64_t used_keys(const Tensor& key, const OptionalTensor& lengths) {
  if (!lengths || !lengths->is_cpu() || lengths->numel() == 0 || key.size(2) == 0) return key.size(2);
  return std::clamp<int64_t>(std::ranges::max(to_ints(*lengths)), 1, key.size(2));
}

Kernel rotary_embedding(const Node& node) {
  return [interleaved = node.flag("interleaved"), heads = node.attr<int64_t>("num_heads", 0),
          rotated = node.attr<int64_t>("rotary_embedding_dim")](const Tensor& x, const Tensor& cos, const Tensor& sin,
                                                                const OptionalTensor& ids) {
    require(x.dim() == 3 || x.dim() == 4, "the input must have rank 3 or 4");
    const Tensor split = x.dim() == 3 ? split_heads(x, heads) : x;
    const auto angles = [&](const Tensor& cache) {
      const Tensor rows = ids ? at::embedding(cache, wrap_indices(*ids, cache.size(0))) : cache;
      return rows.narrow(-1, 0, (rotated == 0 ? split.size(3) : rotated) / 2).unsqueeze(-3);
    };
    const Tensor y = rotate(split, angles(cos), angles(sin), interleaved);
    return x.dim() == 3 ? merge_heads(y) : y;
  };
}

}  // namespace

Tensor positions(int64_t count, const Tensor& like) { return at::arange(count, like.options().dtype(at::kLong)); }

int64_t head_count(const Node& node, const std::string& key) {
  const auto count = node.attr<int64_t>(key);
  require(count > 0 && count < INT32_MAX, "{} is out of range", key);
  return count;
}

Tensor split_heads(const Tensor& x, int64_t heads) {
  require(x.dim() == 3 && heads > 0 && x.size(2) % heads == 0, "the last of three axes must divide into {} heads",
          heads);
  return x.unflatten(2, {heads, x.size(2) / heads}).transpose(1, 2);
}

Tensor merge_heads(const Tensor& x) { return x.transpose(1, 2).flatten(2); }

Tensor mask_to_bias(const Tensor& allowed, const Tensor& like, double blocked) {
  return at::full(allowed.sizes(), blocked, like.options()).masked_fill_(allowed, 0);
}

Attended attend(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options) {
  const int64_t heads = query.size(1);
  require(key.size(1) > 0 && heads % key.size(1) == 0, "{} query heads cannot share {} key heads", heads, key.size(1));
  const auto shared = [&](const Tensor& x) {
    return x.size(1) == heads ? x : x.repeat_interleave(heads / key.size(1), 1);
  };
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  const Tensor scaled = ops::matmul(query * scale, shared(key).transpose(2, 3));
  const Tensor capped = options.softcap > 0 ? (scaled / options.softcap).tanh() * options.softcap : scaled;
  const Tensor biased = options.bias.defined() ? capped + options.bias : capped;
  // A softmax_precision below the type of the scores would only add error.
  const at::ScalarType softmax_dtype =
      at::promote_types(options.softmax_dtype.value_or(at::kFloat), biased.scalar_type());
  const Tensor weights = at::softmax(biased, -1, softmax_dtype).to(value.scalar_type());
  return {ops::matmul(weights, shared(value)), {scaled, capped, biased, weights}};
}

Attended attend_or_zero(Attend core, const Tensor& query, const Tensor& key, const Tensor& value,
                        AttentionOptions options) {
  if (!options.bias.defined()) return core(query, key, value, options);
  const Tensor is_blind = options.bias.isneginf().all(-1, true);
  if (is_blind.is_cpu() && !is_blind.any().item<bool>()) return core(query, key, value, options);
  // Zeroing a NaN afterwards would still leave it in the gradients.
  options.bias = options.bias.masked_fill(is_blind, 0);
  Attended result = core(query, key, value, options);
  result.y = result.y.masked_fill(is_blind, 0);
  if (auto& [scaled, capped, biased, weights] = result.scores; weights.defined()) {
    biased = biased.masked_fill(is_blind, -kInfinity);
    weights = weights.masked_fill(is_blind, 0);
  }
  return result;
}

Kernel attention_kernel(const Node& node, Attend core) {
  const auto shown_step = node.attr<int64_t>("qk_matmul_output_mode");
  require(shown_step >= 0 && shown_step <= 3, "qk_matmul_output_mode must be from 0 to 3");
  const AttentionOptions fixed{.scale = node.optional_attr<float>("scale"),
                               .softcap = node.attr<float>("softcap"),
                               .softmax_dtype = dtype_attr(node, "softmax_precision")};
  return [=, reach = Reach(node), query_heads = node.attr<int64_t>("q_num_heads", 0),
          key_heads = node.attr<int64_t>("kv_num_heads", 0), shows_scores = node.has_output(3)](
             const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
             const OptionalTensor& past_key, const OptionalTensor& past_value, const OptionalTensor& lengths) {
    require(past_key.has_value() == past_value.has_value(), "past_key and past_value go together");
    require(!past_key || !lengths, "nonpad_kv_seqlen cannot be combined with past_key");
    const auto with_heads = [](const Tensor& x, int64_t heads) { return x.dim() == 3 ? split_heads(x, heads) : x; };
    const auto after = [](const OptionalTensor& past, const Tensor& x) { return past ? at::cat({*past, x}, 2) : x; };
    const Tensor query = with_heads(q, query_heads).to(at::promote_types(q.scalar_type(), at::kFloat));
    const Tensor key = after(past_key, with_heads(k, key_heads));
    const Tensor value = after(past_value, with_heads(v, key_heads));
    require(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "Q, K and V must have rank 3 or 4");
    require(key.size(2) == value.size(2), "K and V must have one length");
    const int64_t keys = shows_scores ? key.size(2) : used_keys(key, lengths);
    const auto used = [&](const Tensor& x) { return x.narrow(2, 0, keys).to(query.scalar_type()); };
    AttentionOptions options = fixed;
    options.bias = attention_bias(query, keys, past_key ? past_key->size(2) : 0, reach, mask, lengths);
    const Attended result = attend_or_zero(core, query, used(key), used(value), options);
    const Tensor y = result.y.to(q.scalar_type());
    return std::tuple(q.dim() == 3 ? merge_heads(y) : y, key, value,
                      shows_scores ? result.scores[static_cast<size_t>(shown_step)].to(q.scalar_type()) : Tensor{});
  };
}

Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  const int64_t half = cos.size(-1);
  require(2 * half <= x.size(-1), "{} features cannot be rotated in heads of {}", 2 * half, x.size(-1));
  const int64_t pair_axis = interleaved ? -1 : -2;
  const Tensor pairs = x.narrow(-1, 0, 2 * half).unflatten(-1, interleaved ? Ints{half, 2} : Ints{2, half});
  const Tensor first = pairs.select(pair_axis, 0);
  const Tensor second = pairs.select(pair_axis, 1);
  const Tensor turned = at::stack({first * cos - second * sin, first * sin + second * cos}, pair_axis).flatten(-2);
  return 2 * half == x.size(-1) ? turned : at::cat({turned, x.slice(-1, 2 * half)}, -1);
}

Tensor rotate_by_position(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& ids, bool interleaved) {
  const Tensor rows = wrap_indices(ids, cos.size(0));
  return rotate(x, at::embedding(cos, rows).unsqueeze(1), at::embedding(sin, rows).unsqueeze(1), interleaved);
}

void add_attention_ops(Registry& ops) {
  ops.add("Attention", 23, [](const Node& node) { return attention_kernel(node, attend); });
  ops.add("RotaryEmbedding", 23, rotary_embedding).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
