// The operators that keep a decoder's cache.
#include <cmath>

#include "fast/fused/operators.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/cache.h"
#include "ops/attention.h"

namespace rushlight::fast {
namespace {

// A tensor that no caller sees has come round in a Loop, or was given away. So it is likely to come round again.
bool will_grow_again(const Tensor& past) { return is_unshared(past) || has_room(past); }

// A Concat that extends an input. It keeps its name, which messages show.
Kernel append_to_input(const Node& node) {
  return [given_axis = node.attr<int64_t>("axis", 1)](const Tensor& past, const Tensor& added) -> Value {
    require(past.dtype() == added.dtype(), "the inputs must have the same element type");
    bool fits = past.dim() == added.dim() && added.numel() > 0;
    const int64_t axis = fits ? normalize_axis(given_axis, past.dim()) : 0;
    for (int64_t i = 0; fits && i < past.dim(); ++i) fits = i == axis || past.size(i) == added.size(i);
    if (fits) return append(past, added, axis, will_grow_again(past));
    return concatenate(std::vector<Value>{past, added}, given_axis, false);
  };
}

// GroupQueryAttention as most decoders use it. It declines all else, and whatever is invalid, before it writes
// anything.
class GroupQuery {
 public:
  enum Input : uint8_t { kQuery, kKey, kValue, kPastKey, kPastValue, kLasts, kTotal, kCos, kSin, kFirstUnserved };

  explicit GroupQuery(const Node& node)
      : heads_(head_count(node, "num_heads")),
        key_heads_(head_count(node, "kv_num_heads")),
        window_(node.attr<int64_t>("local_window_size", -1) > 0 ? node.attr<int64_t>("local_window_size") : INT64_MAX),
        scale_(node.attr("scale", 0.0F)),
        rotates_(node.flag("do_rotary")),
        is_interleaved_(node.flag("rotary_interleaved")) {}

  static bool serves(const Node& node) {
    for (size_t i = kFirstUnserved; i < node.inputs.size(); ++i) {
      if (node.has_input(i)) return false;
    }
    return node.has_input(kPastKey) && node.has_input(kPastValue) && node.attr<int64_t>("causal", 1) != 0 &&
           !node.flag("sliding_window_cache") && node.attr<int64_t>("smooth_softmax", 0) != 1 &&
           node.attr("softcap", 0.0F) <= 0;
  }

  bool operator()(Call& call) const {
    Tensors parts = heads_of(call);
    const std::optional<Step> step = parts.empty() ? std::nullopt : step_of(call, parts[kKey]);
    if (!step) return false;
    if (rotates_) {
      const std::optional<Rotation> rotation = rotation_of(call, *step, parts[kQuery].size(3));
      if (!rotation) return false;
      for (const Input role : {kQuery, kKey}) parts[role] = rotate_heads(parts[role], step->starts, *rotation);
    }
    const Tensor keys = extended(call, kPastKey, parts[kKey], *step);
    const Tensor values = extended(call, kPastValue, parts[kValue], *step);
    call.set(0, merge_heads(attended(parts[kQuery], keys, values, *step)));
    call.set(1, keys);
    call.set(2, values);
    return true;
  }

 private:
  // For each sequence, the position of its first query and its length afterwards. `total` is the most that any has.
  struct Step {
    Ints starts;
    Ints ends;
    int64_t total;
  };

  // The query, the key and the value as [batch, heads, length, size].
  Tensors heads_of(const Call& call) const {
    const auto is_usable = [&](Input role) {
      return is_float(call.input(role)) && call.input(role).tensor().dim() == 3 &&
             call.input(role).tensor().numel() > 0;
    };
    const bool is_packed = call.input(kKey).is_none() && call.input(kValue).is_none();
    if (!is_usable(kQuery) || !(is_packed || (is_usable(kKey) && is_usable(kValue))) || heads_ % key_heads_ != 0)
      return {};
    const at::IntArrayRef shape = call.input(kQuery).shape();
    const int64_t size = shape[2] / (is_packed ? heads_ + 2 * key_heads_ : heads_);
    Tensors parts;
    for (int64_t first = 0; const Input role : {kQuery, kKey, kValue}) {
      const Tensor x = dense(call.input(is_packed ? kQuery : role).tensor());
      const int64_t count = role == kQuery ? heads_ : key_heads_;
      const int64_t width = size * (is_packed ? heads_ + 2 * key_heads_ : count);
      if (x.sizes() != at::IntArrayRef({shape[0], shape[1], width})) return {};
      parts.push_back(x.as_strided({shape[0], count, shape[1], size}, {shape[1] * width, size, width, 1},
                                   x.storage_offset() + first));
      if (is_packed) first += count * size;
    }
    return parts;
  }

  static std::optional<Step> step_of(const Call& call, const Tensor& added) {
    const Tensor& past = call.input(kPastKey).tensor();
    const Tensor& other = call.input(kPastValue).tensor();
    const bool is_real = past.scalar_type() == at::kFloat || is_half(call.input(kPastKey).element_type());
    if (!is_real || past.dim() != 4 || other.dtype() != past.dtype() || other.sizes() != past.sizes() ||
        past.sizes() != at::IntArrayRef({added.size(0), added.size(1), past.size(2), added.size(3)}))
      return std::nullopt;
    const int64_t length = added.size(2);
    Step step{.total = to_int(call.input(kTotal).tensor())};
    // Only a first prompt may be padded on the right, and so end before its last query.
    const bool is_first = step.total == length;
    for (const int64_t last : to_ints(call.input(kLasts).tensor())) {
      if (last < (is_first ? -1 : length - 1) || last >= step.total) return std::nullopt;
      step.ends.push_back(last + 1);
      if (step.starts.emplace_back(is_first ? 0 : last + 1 - length) > past.size(2)) return std::nullopt;
    }
    const bool fits =
        std::ssize(step.ends) == added.size(0) && step.total >= length && step.total <= past.size(2) + length;
    return fits ? std::optional(step) : std::nullopt;
  }

  std::optional<Rotation> rotation_of(const Call& call, const Step& step, int64_t size) const {
    if (!is_float(call.input(kCos)) || !is_float(call.input(kSin))) return std::nullopt;
    const Tensor& cos = call.input(kCos).tensor();
    const Tensor& sin = call.input(kSin).tensor();
    const bool fits = cos.dim() == 2 && sin.sizes() == cos.sizes() && cos.is_contiguous() && sin.is_contiguous() &&
                      2 * cos.size(1) <= size &&
                      std::ranges::max(step.starts) + call.input(kQuery).shape()[1] <= cos.size(0);
    return fits ? std::optional(Rotation{cos, sin, is_interleaved_}) : std::nullopt;
  }

  // A cache either grows by the new tokens, or has a fixed capacity in which each sequence's go after its own past
  // ones.
  static Tensor extended(const Call& call, Input role, const Tensor& given, const Step& step) {
    const Tensor& past = call.input(role).tensor();
    const Tensor added = given.dtype() == past.dtype() ? given : given.to(past.scalar_type());
    const int64_t kept = past.size(2);
    if (step.total == kept + added.size(2) && std::ranges::count(step.starts, kept) == added.size(0))
      return append(past, added, 2, will_grow_again(past));
    const bool is_in_place = kept >= step.total && call.is_expiring(role) && is_unshared(past) && past.is_contiguous();
    const Tensor cache = is_in_place ? past
                                     : allocate({past.size(0), past.size(1), std::max(kept, step.total), past.size(3)},
                                                past.scalar_type())
                                           .zero_();
    for (int64_t item = 0; const int64_t start : step.starts) {
      if (!is_in_place) cache[item].narrow(1, 0, start).copy_(past[item].narrow(1, 0, start));
      cache[item].narrow(1, start, added.size(2)).copy_(added[item]);
      ++item;
    }
    return cache;
  }

  Tensor attended(const Tensor& query, const Tensor& keys, const Tensor& values, const Step& step) const {
    const auto up_to = [&](const Tensor& q, const Tensor& k, const Tensor& v, size_t item) {
      const int64_t end = step.ends[item];
      const int64_t first = std::max<int64_t>(step.starts[item] + 1 - window_, 0);  // No query sees an earlier key.
      if (end == 0) return at::zeros_like(q);
      Scoring scoring{scale_ != 0 ? scale_ : static_cast<float>(1 / std::sqrt(static_cast<double>(q.size(3))))};
      if (q.size(2) > 1) scoring.causal = {step.starts[item] - first, window_};
      const auto seen = [&](const Tensor& x) { return end - first == x.size(2) ? x : x.slice(2, first, end); };
      return grouped_attention(q, seen(k).mT(), seen(v), std::move(scoring));
    };
    if (std::ranges::count(step.ends, step.ends[0]) == query.size(0)) return up_to(query, keys, values, 0);
    Tensors items;
    for (int64_t i = 0; i < query.size(0); ++i)
      items.push_back(up_to(query.narrow(0, i, 1), keys.narrow(0, i, 1), values.narrow(0, i, 1), items.size()));
    return at::cat(items);
  }

  int64_t heads_;
  int64_t key_heads_;
  int64_t window_;
  float scale_;  // 0 stands for the usual one.
  bool rotates_;
  bool is_interleaved_;
};

}  // namespace

void add_fused_decoding(Registry& ops) {
  add_fused(ops, "Concat", append_to_input).output_type = [](const Node& node, size_t, const GraphView& graph) {
    return graph.element_type(node.inputs[0]);
  };
  ops.tune("com.microsoft:GroupQueryAttention",
           {ElementType::kFloat, [](const Node& node, const Target& target) {
              return has_fused_kernels(target) && GroupQuery::serves(node) ? Attempt(GroupQuery(node)) : nullptr;
            }});
}

}  // namespace rushlight::fast
