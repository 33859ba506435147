// com.microsoft: the attention operators, around the one attention.
#include "ops/attention.h"

#include "ops/families.h"
#include "ops/microsoft/expansion.h"
#include "ops/plain_operators.h"
#include "rushlight/plan.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

Tensor after(const OptionalTensor& past, const Tensor& x) { return past ? at::cat({*past, x}, 2) : x; }

// What the attention operators have in common: heads, a scale, and masks that add a large negative number.
class Heads {
 public:
  Heads(const Node& node, Attend core)
      : count(head_count(node, "num_heads")),
        attend_(core),
        causal_(node.flag("unidirectional")),
        blocked_(node.attr("mask_filter_value", -10000.0F)) {
    if (const float scale = node.attr("scale", 0.0F); scale != 0) options_.scale = scale;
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
    if (!causal_ || query.size(2) == 1) return result;  // A single query is the latest, and sees all keys.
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
Kernel projected_attention(const Node& node, Attend core) {
  return [heads = Heads(node, core), sizes = node.attr<Ints>("qkv_hidden_sizes", {}), keeps = node.has_output(1)](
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

Kernel multi_head_attention(const Node& node, Attend core) {
  require(!node.has_output(3), "output qk is not supported");
  return
      [heads = Heads(node, core)](const Tensor& q, const OptionalTensor& k, const OptionalTensor& v,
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

auto around_attention(const TunedSteps& steps, Kernel (*definition)(const Node&, Attend)) {
  return
      [=](const Node& node, const Target& target) { return in_float(definition(node, steps.attention_for(target))); };
}

}  // namespace

void add_microsoft_attention_ops(Registry& ops, const TunedSteps& steps) {
  add_expanded(ops, "Attention", attention);
  add_expanded(ops, "QAttention", quantized_attention);
  add_kernel(ops, "rushlight:ProjectedAttention", around_attention(steps, projected_attention));
  add_kernel(ops, kDomain + "MultiHeadAttention", around_attention(steps, multi_head_attention));
}

}  // namespace rushlight::ops
