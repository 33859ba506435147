// com.microsoft: GroupQueryAttention and its block-sparse form, and the cache of keys and values that they keep.
#include <algorithm>

#include "ops/attention.h"
#include "ops/families.h"
#include "ops/microsoft/expansion.h"
#include "ops/plain_operators.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

constexpr size_t kPastKey = 3;

// Each sequence's new keys go after its own past ones, in a cache that may be longer than both.
Tensor extended_cache(const OptionalTensor& past, const Tensor& added, const Tensor& starts, int64_t length) {
  const int64_t kept = past ? past->size(2) : 0;
  if (!added.is_cpu()) {
    const Tensor is_unused = positions(length, added).unsqueeze(1) >= starts;
    Tensor cache = past ? pad_constant(*past, {0, 0, length - kept, 0}).masked_fill(is_unused, 0)
                        : at::zeros({added.size(0), added.size(1), length, added.size(3)}, added.options());
    return cache.scatter_(2, (starts + positions(added.size(2), added).unsqueeze(1)).expand_as(added), added);
  }
  const Ints firsts = to_ints(starts);
  if (kept + added.size(2) == length && std::ranges::count(firsts, kept) == std::ssize(firsts))
    return past ? at::cat({*past, added}, 2) : added;
  Tensor cache = at::zeros({added.size(0), added.size(1), length, added.size(3)}, added.options());
  for (int64_t i = 0; i < added.size(0); ++i) {
    const int64_t start = firsts[static_cast<size_t>(i)];
    if (past) cache[i].narrow(1, 0, start).copy_((*past)[i].narrow(1, 0, start));
    cache[i].narrow(1, start, added.size(2)).copy_(added[i]);
  }
  return cache;
}

// One call's tokens. The tensors are [batch, 1, 1, 1].
struct Step {
  Tensor starts;  // The position of each sequence's first query.
  Tensor ends;    // How many tokens it has afterwards.
  int64_t total;  // The most that any has.
};

// The keys or the values of a step.
struct Cached {
  Tensor attended;
  Tensor present;
  Tensor first;  // The position of the first row that is attended to. Undefined if it is 0.
};

Cached in_whole_cache(const OptionalTensor& past, const Tensor& added, const Step& step) {
  constexpr const char* kMisfit = "seqlens_k does not fit the cache";
  const int64_t kept = past ? past->size(2) : 0;
  if (added.size(2) == 0) {  // The layer borrows the cache of another, which has put this step's keys there.
    require(past && kept >= step.total, kMisfit);
    return {past->narrow(2, 0, step.total), *past};
  }
  const int64_t capacity = std::max(step.total, kept);
  const Tensor starts = clamp_or_fail(step.starts, 0, std::min(kept, capacity - added.size(2)), kMisfit);
  const Tensor all = extended_cache(past, added, starts, capacity);
  return {all.narrow(2, 0, step.total), all};
}

// Such a cache holds the latest positions from its first row on. When it is full, it drops all that lie before the
// window at once.
Cached in_sliding_cache(const OptionalTensor& past, const Tensor& added, const Step& step, int64_t window) {
  require(past && past->size(2) >= window, "a sliding cache must have room for local_window_size positions");
  const int64_t capacity = past->size(2);
  const int64_t dropped_at_once = capacity - window + 1;
  const auto dropped_by = [&](const Tensor& tokens) {
    return ((tokens - capacity).clamp_min(0) + (dropped_at_once - 1)).floor_divide(dropped_at_once) * dropped_at_once;
  };
  if (added.size(2) == 0) return {*past, *past, dropped_by(step.ends)};
  const Tensor first = dropped_by(step.starts);
  const int64_t length = capacity + added.size(2);
  const Tensor all = extended_cache(past, added, step.starts - first, length);
  const Tensor rows = dropped_by(step.ends) - first + positions(capacity, added).unsqueeze(1);
  const Tensor present = all.gather(2, rows.clamp_max(length - 1).expand_as(*past));
  return {all, present.masked_fill(rows >= step.ends - first, 0), first};
}

class GroupQueryAttention {
 public:
  GroupQueryAttention(const Node& node, Attend core)
      : attend_(core),
        heads_(head_count(node, "num_heads")),
        key_heads_(head_count(node, "kv_num_heads")),
        window_(node.attr<int64_t>("local_window_size", -1)),
        is_causal_(node.attr<int64_t>("causal", 1) != 0),
        slides_(node.flag("sliding_window_cache")),
        rotates_(node.flag("do_rotary")),
        is_interleaved_(node.flag("rotary_interleaved")),
        is_smooth_(node.attr<int64_t>("smooth_softmax", 0) == 1) {
    refuse(node, {"qk_output"});
    require(window_ > 0 ? is_causal_ : !slides_,
            "sliding_window_cache needs a local_window_size, and that needs causal");
    if (const float scale = node.attr("scale", 0.0F); scale != 0) options_.scale = scale;
    options_.softcap = node.attr("softcap", 0.0F);
  }

  std::tuple<Tensor, Tensor, Tensor> operator()(const Tensor& q, const OptionalTensor& k, const OptionalTensor& v,
                                                const OptionalTensor& past_key, const OptionalTensor& past_value,
                                                const Tensor& last_positions, int64_t total, const OptionalTensor& cos,
                                                const OptionalTensor& sin, const OptionalTensor& ids,
                                                const OptionalTensor& extra, const OptionalTensor& sinks) const {
    require(k.has_value() == v.has_value() && (!rotates_ || (cos && sin)),
            "key and value go together, and do_rotary needs both caches");
    Tensors parts = k ? Tensors{split_heads(q, heads_), split_heads(*k, key_heads_), split_heads(*v, key_heads_)}
                      : split_heads(q, heads_ + 2 * key_heads_).split_with_sizes({heads_, key_heads_, key_heads_}, 1);
    check_shapes(parts, past_key, past_value);
    const int64_t length = q.size(1);
    require(last_positions.numel() == q.size(0), "seqlens_k needs an entry for each batch item");
    // Only a first prompt may be padded on the right, and so end before its last query.
    const bool is_first = total == length;
    const Tensor lasts = convert(last_positions, at::kLong).reshape({-1, 1, 1, 1});
    const Tensor ends =
        clamp_or_fail(lasts, is_first ? -1 : length - 1, total - 1, "seqlens_k does not fit the cache") + 1;
    const Step step{is_first ? at::zeros_like(ends) : ends - length, ends, total};

    const Tensor own = step.starts + positions(length, q).unsqueeze(1);
    for (size_t i = 0; rotates_ && i < 2 && parts[i].size(2) > 0; ++i)
      parts[i] = rotate_by_position(parts[i], *cos, *sin, ids ? *ids : own.view({-1, length}), is_interleaved_);
    const Cached keys = cached(past_key, parts[1], step);
    const Cached values = cached(past_value, parts[2], step);
    const Tensor y = attend(parts[0], keys.attended, values.attended, bias(keys, own, step, extra), sinks);
    return {merge_heads(y), keys.present, values.present};
  }

 private:
  static void check_shapes(const Tensors& parts, const OptionalTensor& past_key, const OptionalTensor& past_value) {
    const int64_t added = parts[1].size(2);
    require(parts[2].size(2) == added && (added == 0 || added == parts[0].size(2)),
            "key and value must both be as long as the query, or empty");
    require(parts[1].size(0) == parts[0].size(0) && parts[2].size(0) == parts[0].size(0),
            "key and value need an entry for each batch item");
    const auto fits = [](const OptionalTensor& past, const Tensor& x) {
      return !past ||
             (past->dim() == 4 && past->sizes() == at::IntArrayRef({x.size(0), x.size(1), past->size(2), x.size(3)}));
    };
    require(fits(past_key, parts[1]) && fits(past_value, parts[2]),
            "the past must be [batch, kv_num_heads, length, head size]");
    require((past_key ? past_key->size(2) : 0) == (past_value ? past_value->size(2) : 0),
            "past_key and past_value must have one length");
  }

  Cached cached(const OptionalTensor& past, const Tensor& added, const Step& step) const {
    return slides_ ? in_sliding_cache(past, added, step, window_) : in_whole_cache(past, added, step);
  }

  // `own` has the position of each query, as [batch, 1, length, 1].
  Tensor bias(const Cached& keys, const Tensor& own, const Step& step, const OptionalTensor& extra) const {
    Tensor theirs = positions(keys.attended.size(2), own);
    if (keys.first.defined()) theirs = theirs + keys.first;
    Tensor is_visible = theirs < step.ends;
    if (is_causal_) is_visible = is_visible & (theirs <= own);
    if (window_ > 0) is_visible = is_visible & (own - theirs < window_);
    const Tensor hidden = mask_to_bias(is_visible, keys.attended);
    if (!extra) return hidden;
    require(extra->dim() == 4 && extra->size(3) >= step.total, "attention_bias needs a column for each position");
    if (!keys.first.defined()) return hidden + extra->narrow(3, 0, step.total);
    const Tensor columns = theirs.clamp_max(step.total - 1).expand({-1, extra->size(1), extra->size(2), -1});
    return hidden + extra->expand({own.size(0), -1, -1, -1}).gather(3, columns);
  }

  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias,
                const OptionalTensor& sinks) const {
    AttentionOptions options = options_;
    if (!is_smooth_ && !sinks) {
      options.bias = bias;
      // A NaN in a row of padding would reach the real tokens in the next layer.
      return attend_or_zero(attend_, query, key, value, options).y;
    }
    // A sink takes part of each row's weight and gives nothing: a further key, with a value of zeros.
    options.bias = pad_constant(bias.expand({-1, heads_, -1, -1}), {0, 1});
    if (sinks) options.bias.select(3, -1).copy_(sinks->view({1, -1, 1}));
    return attend_(query, pad_constant(key, {0, 0, 1, 0}), pad_constant(value, {0, 0, 1, 0}), options).y;
  }

  Attend attend_;
  AttentionOptions options_;
  int64_t heads_;
  int64_t key_heads_;
  int64_t window_;
  bool is_causal_;
  bool slides_;
  bool rotates_;
  bool is_interleaved_;
  bool is_smooth_;
};

// Which blocks of keys each query sees, as [batch, layouts, queries, blocks]. A layout is a matrix from blocks of
// queries to blocks of keys, in compressed rows. `firsts` has the position of each sequence's first query.
Tensor visible_blocks(const Tensor& given_rows, const Tensor& given_columns, const Ints& firsts, int64_t queries,
                      int64_t total, int64_t block_size) {
  const int64_t blocks = ceil_div(total, block_size);
  require(given_rows.dim() == 2 && given_columns.dim() == 2 && given_rows.size(0) == given_columns.size(0),
          "block_row_indices and block_col_indices need a row for each layout");
  require(given_rows.size(1) > blocks, "the layouts do not cover {} positions", total);
  const auto rows = given_rows.accessor<int32_t, 2>();
  const auto columns = given_columns.accessor<int32_t, 2>();
  Tensor result = at::zeros({std::ssize(firsts), rows.size(0), queries, blocks}, at::kBool);
  auto is_visible = result.accessor<bool, 4>();
  for (int64_t item = 0; const int64_t first : firsts) {
    require(first >= 0 && first <= total - queries, "key_total_sequence_lengths does not fit the cache");
    for (int64_t layout = 0; layout < rows.size(0); ++layout) {
      for (int64_t query = 0; query < queries; ++query) {
        const int64_t row = (first + query) / block_size;
        require(rows[layout][row] >= 0 && rows[layout][row + 1] <= columns.size(1),
                "block_row_indices is out of range");
        for (int64_t entry = rows[layout][row]; entry < rows[layout][row + 1]; ++entry) {
          const int64_t block = columns[layout][entry];
          require(block >= 0, "block_col_indices is out of range");
          if (block < blocks) is_visible[item][layout][query][block] = true;
        }
      }
    }
    ++item;
  }
  return result;
}

// The heads take the layouts in turn.
Kernel sparse_attention(const Node& node, Attend core) {
  const auto block_size = node.attr<int64_t>("sparse_block_size");
  require(block_size > 0, "sparse_block_size must be positive");
  const auto kernel = [block_size, heads = head_count(node, "num_heads"), dense = GroupQueryAttention(node, core)](
                          const Tensor& q, const OptionalTensor& k, const OptionalTensor& v, const Tensor& past_key,
                          const Tensor& past_value, const Tensor& rows, const Tensor& columns, int64_t total,
                          const Ints& lengths, const OptionalTensor& cos, const OptionalTensor& sin) {
    require(q.dim() == 3 && total >= q.size(1), "the query must have rank 3, and fit in total_sequence_length");
    Ints firsts;
    for (const int64_t length : lengths)
      firsts.push_back(total == q.size(1) ? 0 : std::max<int64_t>(length, 0) - q.size(1));
    const Tensor blocks = upload(visible_blocks(rows, columns, firsts, q.size(1), total, block_size), q.device());
    require(blocks.size(1) > 0 && heads % blocks.size(1) == 0, "the number of layouts must divide num_heads");
    const Tensor bias = mask_to_bias(blocks, q).index_select(3, positions(total, q).floor_divide(block_size));
    return dense(q, k, v, past_key, past_value, upload(int_tensor(lengths) - 1, q.device()), total, cos, sin, {},
                 bias.repeat({1, heads / blocks.size(1), 1, 1}), {});
  };
  return in_float(Kernel(kernel).reading_on_host({5, 6}));
}

// The fast plan gives it floats, but leaves a cache of halves as it is.
Kernel keeping_cache_type(Kernel kernel) {
  const Positions host_inputs = kernel.host_inputs();
  return Kernel([kernel = std::move(kernel)](Call& call) {
           kernel(call);
           for (size_t i = 1; i <= 2; ++i) {
             const Value& past = call.input(kPastKey + i - 1);
             if (past.is_tensor() && call.wants(i))
               call.set(i, call.output(i).tensor().to(past.tensor().scalar_type()));
           }
         })
      .reading_on_host(host_inputs);
}

}  // namespace

void add_microsoft_group_query_ops(Registry& ops, const TunedSteps& steps) {
  add_kernel(ops, kDomain + "GroupQueryAttention", [steps](const Node& node, const Target& target) {
    return keeping_cache_type(in_float(GroupQueryAttention(node, steps.attention_for(target))));
  }).output_type = [](const Node& node, size_t output, const GraphView& graph) {
    const size_t like = output > 0 && node.has_input(kPastKey) ? kPastKey : 0;
    return node.has_input(like) ? graph.element_type(node.inputs[like]) : ElementType::kUndefined;
  };
  add_kernel(ops, kDomain + "SparseAttention", [steps](const Node& node, const Target& target) {
    return sparse_attention(node, steps.attention_for(target));
  });
}

}  // namespace rushlight::ops
