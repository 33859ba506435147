// com.microsoft: the attention operators, around the one attention.
#include "ops/attention.h"

#include <algorithm>

#include "ops/families.h"
#include "ops/fast/attention.h"
#include "ops/microsoft/expansion.h"
#include "rushlight/plan.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

Tensor positions(int64_t count, const Tensor& like) { return at::arange(count, like.options().dtype(at::kLong)); }
Tensor after(const OptionalTensor& past, const Tensor& x) { return past ? at::cat({*past, x}, 2) : x; }

void refuse(const Node& node, std::initializer_list<std::string_view> flags) {
  for (const std::string_view flag : flags) require(!node.flag(flag), "attribute '{}' is not supported", flag);
}

int64_t head_count(const Node& node, const std::string& key) {
  const auto count = node.attr<int64_t>(key);
  require(count > 0 && count < INT32_MAX, "{} is out of range", key);
  return count;
}

// What the attention operators have in common: heads, a scale, and masks that add a large negative number.
class Heads {
 public:
  Heads(const Node& node, const Target& target)
      : count(head_count(node, "num_heads")),
        attend_(fast::attention_for(target)),
        causal_(node.flag("unidirectional")),
        blocked_(node.attr("mask_filter_value", -10000.0F)) {
    if (const float scale = node.attr("scale", 0.0F); scale != 0) options_.scale = scale;
    options_.softcap = node.attr("softcap", 0.0F);
  }

  // [batch, length, heads * size]
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value, Tensor bias) const {
    AttentionOptions options = options_;
    options.bias = std::move(bias);
    return merge_heads(attend_(query, key, value, options).y);
  }

  Tensor bias(const Tensor& query, int64_t keys, int64_t past, const OptionalTensor& mask,
              const OptionalTensor& extra) const {
    Tensor result = mask ? mask_to_bias(allowed(*mask, query, keys), query, blocked_) : Tensor{};
    if (extra) result = result.defined() ? result + *extra : *extra;
    if (!causal_) return result;
    const Tensor future =
        mask_to_bias(positions(keys, query) <= positions(query.size(2), query).unsqueeze(1) + past, query);
    return result.defined() ? result + future : future;
  }

  int64_t count;

 private:
  // A mask of rank 1 holds each sequence's end, and perhaps then each one's start. Others hold 1 for a visible key.
  static Tensor allowed(const Tensor& mask, const Tensor& query, int64_t keys) {
    const int64_t batch = query.size(0);
    if (mask.dim() == 1) {
      const auto bounds = [&](int64_t first) { return mask.narrow(0, first, batch).view({batch, 1, 1, 1}); };
      const Tensor before_end = positions(keys, query) < bounds(0);
      return mask.size(0) == 2 * batch ? before_end & (positions(keys, query) >= bounds(batch)) : before_end;
    }
    require(mask.dim() >= 2 && mask.dim() <= 4, "the mask must have rank 1 to 4");
    if (mask.dim() == 4) return mask.narrow(2, keys - query.size(2), query.size(2)).narrow(3, 0, keys) > 0;
    return (mask.dim() == 2 ? mask.unsqueeze(1) : mask).unsqueeze(1) > 0;
  }

  Attend attend_;
  AttentionOptions options_;
  bool causal_;
  float blocked_;
};

// Attention and QAttention after their projection. Keys and values are stacked in `past` and in the second output.
Kernel projected_attention(const Node& node, const Target& target) {
  return [heads = Heads(node, target), sizes = node.attr<Ints>("qkv_hidden_sizes", {}), keeps = node.has_output(1)](
             const Tensor& projected, const OptionalTensor& mask, const OptionalTensor& past,
             const OptionalTensor& extra) {
    require(projected.dim() == 3 && (sizes.empty() ? projected.size(2) % 3 == 0 : sizes.size() == 3),
            "the weights must hold Q, K and V");
    require(!past || (past->dim() == 5 && past->size(0) == 2), "past must be [2, batch, heads, length, size]");
    const Tensors parts = sizes.empty() ? projected.tensor_split(3, 2) : projected.split_with_sizes(sizes, 2);
    const Tensor query = split_heads(parts[0], heads.count);
    const Tensor key = after(past ? OptionalTensor((*past)[0]) : past, split_heads(parts[1], heads.count));
    const Tensor value = after(past ? OptionalTensor((*past)[1]) : past, split_heads(parts[2], heads.count));
    const Tensor bias = heads.bias(query, key.size(2), key.size(2) - query.size(2), mask, extra);
    return std::tuple(heads(query, key, value, bias), keeps ? at::stack({key, value}) : Tensor{});
  };
}

void attend_projected(Expansion& x, Names inputs) {
  const Names outputs =
      x.apply("rushlight:ProjectedAttention", std::move(inputs), x.node.attributes, x.node.has_output(1) ? 2 : 1);
  for (size_t i = 0; i < outputs.size(); ++i) x.output(i, outputs[i]);
}

void attention(Expansion& x) {
  refuse(x.node, {"do_rotary", "past_present_share_buffer"});
  attend_projected(x, {x.plus(x("MatMul", {x.input(0), x.input(1)}), x.input(2)), x.input(3), x.input(4), x.input(5)});
}

void quantized_attention(Expansion& x) {
  refuse(x.node, {"do_rotary", "past_present_share_buffer"});
  const std::string projected = x(kDomain + "MatMulIntegerToFloat",
                                  {x.input(0), x.input(1), x.input(3), x.input(4), x.input(6), x.input(7), x.input(2)});
  attend_projected(x, {projected, x.input(5), x.input(8)});
}

Kernel multi_head_attention(const Node& node, const Target& target) {
  require(!node.has_output(3), "output qk is not supported");
  return
      [heads = Heads(node, target)](const Tensor& q, const OptionalTensor& k, const OptionalTensor& v,
                                    const OptionalTensor& bias, const OptionalTensor& mask, const OptionalTensor& extra,
                                    const OptionalTensor& past_key, const OptionalTensor& past_value) {
        // Q, K and V, or K and V, may come packed as [batch, length, heads, 3 or 2, size].
        Tensors parts{q};
        if (k) parts.push_back(*k);
        if (v) parts.push_back(*v);
        if (parts.back().dim() == 5) {
          const Tensors unpacked = parts.back().unbind(3);
          parts.pop_back();
          for (const Tensor& part : unpacked) parts.push_back(part.flatten(2));
        }
        require(parts.size() == 3 && parts[0].dim() == 3, "it needs a query, a key and a value");
        // A key and a value of rank 4 have their heads, and their bias, already.
        for (int64_t offset = 0; Tensor& part : parts) {
          if (part.dim() != 3) continue;
          if (bias) part = part + bias->narrow(0, std::exchange(offset, offset + part.size(2)), part.size(2));
          part = split_heads(part, heads.count);
        }
        const Tensor key = after(past_key, parts[1]);
        const Tensor value = after(past_value, parts[2]);
        const Tensor scores_bias = heads.bias(parts[0], key.size(2), past_key ? past_key->size(2) : 0, mask, extra);
        return std::tuple(heads(parts[0], key, value, scores_bias), key, value);
      };
}

// `x` is [batch, heads, length, size], and `ids` is [batch or 1, length].
Tensor rotate_by_position(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& ids, bool interleaved) {
  const Tensor rows = wrap_indices(ids, cos.size(0));
  return rotate(x, at::embedding(cos, rows).unsqueeze(1), at::embedding(sin, rows).unsqueeze(1), interleaved);
}

Kernel rotary_embedding(const Node& node) {
  refuse(node, {"is_packed_batching"});
  return [interleaved = node.flag("interleaved"), heads = node.attr<int64_t>("num_heads", 0),
          rotated = node.attr<int64_t>("rotary_embedding_dim", 0)](const Tensor& x, const Tensor& ids,
                                                                   const Tensor& cos, const Tensor& sin) {
    require((x.dim() == 3 || x.dim() == 4) && cos.dim() == 2 && cos.size(1) > 0,
            "the input must have rank 3 or 4, and the caches rank 2");
    const Tensor split = x.dim() == 4 ? x : split_heads(x, heads > 0 ? heads : x.size(2) / (2 * cos.size(1)));
    // A single id is the position of the first token.
    const Tensor rows = ids.dim() == 2 ? ids : (ids.reshape({1, 1}) + positions(split.size(2), x));
    const int64_t pairs = rotated > 0 ? rotated / 2 : cos.size(1);
    const Tensor y = rotate_by_position(split, cos.narrow(1, 0, pairs), sin.narrow(1, 0, pairs), rows, interleaved);
    return x.dim() == 4 ? y : merge_heads(y);
  };
}

// Each sequence's new keys go after its own past ones, in a cache that may be longer than both.
Tensor extended_cache(const OptionalTensor& past, const Tensor& added, const Tensor& starts, int64_t length) {
  const int64_t kept = past ? past->size(2) : 0;
  if (!added.is_cpu()) {
    const Tensor first = starts.view({-1, 1, 1, 1});
    const Tensor is_unused = positions(length, added).unsqueeze(1) >= first;
    Tensor cache = past ? pad_constant(*past, {0, 0, length - kept, 0}).masked_fill(is_unused, 0)
                        : at::zeros({added.size(0), added.size(1), length, added.size(3)}, added.options());
    return cache.scatter_(2, (first + positions(added.size(2), added).unsqueeze(1)).expand_as(added), added);
  }
  const Ints firsts = to_ints(starts);
  if (kept + added.size(2) == length && std::ranges::count(firsts, kept) == std::ssize(firsts))
    return after(past, added);
  Tensor cache = at::zeros({added.size(0), added.size(1), length, added.size(3)}, added.options());
  for (int64_t i = 0; i < added.size(0); ++i) {
    const int64_t start = firsts[static_cast<size_t>(i)];
    if (past) cache[i].narrow(1, 0, start).copy_((*past)[i].narrow(1, 0, start));
    cache[i].narrow(1, start, added.size(2)).copy_(added[i]);
  }
  return cache;
}

Kernel group_query_attention(const Node& node, const Target& target) {
  refuse(node, {"qk_output", "sliding_window_cache"});
  require(node.attr<int64_t>("causal", 1) == 1, "attention that is not causal is not supported");
  return [heads = Heads(node, target), key_heads = head_count(node, "kv_num_heads"), rotates = node.flag("do_rotary"),
          interleaved = node.flag("rotary_interleaved"), window = node.attr<int64_t>("local_window_size", -1),
          smooth = node.attr<int64_t>("smooth_softmax", 0) == 1](
             const Tensor& q, const OptionalTensor& k, const OptionalTensor& v, const OptionalTensor& past_key,
             const OptionalTensor& past_value, const Tensor& last_positions, int64_t total, const OptionalTensor& cos,
             const OptionalTensor& sin, const OptionalTensor& ids, const OptionalTensor& extra,
             const OptionalTensor& sinks) {
    require(k.has_value() == v.has_value() && (!rotates || (cos && sin)),
            "key and value go together, and do_rotary needs both caches");
    Tensors parts =
        k ? Tensors{split_heads(q, heads.count), split_heads(*k, key_heads), split_heads(*v, key_heads)}
          : split_heads(q, heads.count + 2 * key_heads).split_with_sizes({heads.count, key_heads, key_heads}, 1);
    const int64_t length = q.size(1);
    require(last_positions.numel() == q.size(0) && parts[1].size(0) == q.size(0) && parts[2].size(0) == q.size(0),
            "key, value and seqlens_k need an entry for each batch item");
    const auto fits = [](const OptionalTensor& past, const Tensor& added) {
      return !past || (past->dim() == 4 &&
                       past->sizes() == at::IntArrayRef({added.size(0), added.size(1), past->size(2), added.size(3)}));
    };
    require(fits(past_key, parts[1]) && fits(past_value, parts[2]),
            "the past must be [batch, kv_num_heads, length, head size]");
    const int64_t kept = past_key ? past_key->size(2) : 0;
    require(kept == (past_value ? past_value->size(2) : 0), "past_key and past_value must have one length");
    const int64_t capacity = std::max(total, kept);
    const Tensor ends = clamp_or_fail(convert(last_positions, at::kLong).reshape({-1, 1, 1, 1}), -1, INT32_MAX - 1,
                                      "seqlens_k is out of range") +
                        1;
    const Tensor starts =
        clamp_or_fail(total == length ? at::zeros_like(ends) : ends - length, 0,
                      std::min(kept, capacity - parts[1].size(2)), "seqlens_k does not fit the cache");
    require(parts[2].size(2) == parts[1].size(2), "key and value must have one length");
    const Tensor own = starts.view({-1, 1}) + positions(length, q);
    for (size_t i = 0; rotates && i < 2; ++i)
      parts[i] = rotate_by_position(parts[i], *cos, *sin, ids ? *ids : own, interleaved);

    const Tensor all_keys = extended_cache(past_key, parts[1], starts, capacity);
    const Tensor all_values = extended_cache(past_value, parts[2], starts, capacity);
    Tensor key = all_keys.narrow(2, 0, total);
    Tensor value = all_values.narrow(2, 0, total);
    const Tensor age = own.view({-1, 1, length, 1}) - positions(total, q);
    const Tensor is_visible = (age >= 0) & (positions(total, q) < ends);
    Tensor bias = mask_to_bias(window > 0 ? is_visible & (age < window) : is_visible, q);
    if (extra) bias = bias + extra->narrow(-1, 0, total);
    if (smooth || sinks) {
      // A sink takes part of each row's weight and gives nothing: a further key, with a value of zeros.
      bias = pad_constant(bias.expand({-1, heads.count, -1, -1}), {0, 1});
      if (sinks) bias.select(3, total).copy_(sinks->view({1, -1, 1}));
      key = pad_constant(key, {0, 0, 1, 0});
      value = pad_constant(value, {0, 0, 1, 0});
    }
    return std::tuple(heads(parts[0], key, value, bias), all_keys, all_values);
  };
}

template <Kernel (*kDefinition)(const Node&, const Target&)>
Kernel computed_in_float(const Node& node, const Target& target) {
  return in_float(kDefinition(node, target));
}

}  // namespace

void add_microsoft_attention_ops(Registry& ops) {
  add_expanded(ops, "Attention", attention);
  add_expanded(ops, "QAttention", quantized_attention);
  add_kernel(ops, "rushlight:ProjectedAttention", computed_in_float<projected_attention>);
  add_kernel(ops, kDomain + "GroupQueryAttention", computed_in_float<group_query_attention>);
  add_kernel(ops, kDomain + "MultiHeadAttention", computed_in_float<multi_head_attention>);
  add_kernel(ops, kDomain + "RotaryEmbedding", rotary_embedding).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
