#include "fast/fused/attention.h"

#include <cmath>

#include "fast/fused/operators.h"
#include "kernels/attention/attention.h"

namespace rushlight::fast {
namespace {

using enum SpelledAttention::Input;

// The factors and the divisor as one number. Nothing unless each is one float, and the result a normal one.
std::optional<float> joint_scale(const Call& call) {
  double scale = 1;
  for (const size_t role : {kQueryFactor, kKeyFactor, kScoreFactor, kScoreDivisor}) {
    const Value& input = call.input(role);
    if (input.is_none()) continue;
    if (!is_float(input) || input.tensor().numel() != 1 || input.tensor().dim() > 2) return std::nullopt;
    const float factor = *floats(input.tensor());
    scale = role == kScoreDivisor ? scale / factor : scale * factor;
  }
  return std::isnormal(static_cast<float>(scale)) ? std::optional(static_cast<float>(scale)) : std::nullopt;
}

// [batch, heads, length, size], of a tensor that repeats each head on its third axis. Undefined unless `shape` merges
// the heads with their repeats, into as many as the query has.
Tensor without_repeats(const Tensor& x, const Value& shape, const Tensor& query) {
  if (x.dim() != 5 || query.dim() != 4 || x.numel() == 0 || (x.size(2) > 1 && x.stride(2) != 0)) return {};
  const Ints merged{x.size(0), x.size(1) * x.size(2), x.size(3), x.size(4)};
  Ints stated = to_ints(shape.tensor());
  if (const auto free = std::ranges::find(stated, -1); free != stated.end() && stated.size() == merged.size())
    *free = merged[static_cast<size_t>(free - stated.begin())];
  return stated == merged && merged[1] == query.size(1) ? x.select(2, 0) : Tensor{};
}

Kernel spelled_attention(const Node& node, const Target& target) {
  const auto attempt = [details = *details_of<SpelledAttention>(&node)](Call& call) {
    for (const size_t role : {kQuery, kKeys, kValues, kBias}) {
      const bool may_be_half = (role == kKeys || role == kValues) && is_half(call.input(role).element_type());
      if (!call.input(role).is_none() && !is_float(call.input(role)) && !may_be_half) return false;
    }
    const std::optional<float> scale = joint_scale(call);
    const Tensor& query = call.input(kQuery).tensor();
    if (!scale || !has_rows_along(query, details.axis)) return false;
    const Scoring scoring{*scale, call.input(kBias).is_none() ? Tensor{} : call.input(kBias).tensor(),
                          details.nan_to_zero};
    if (call.input(kKeyShape).is_none())
      return set_if_defined(call,
                            fused_attention(query, call.input(kKeys).tensor(), call.input(kValues).tensor(), scoring));
    const Tensor keys = without_repeats(call.input(kKeys).tensor(), call.input(kKeyShape), query);
    const Tensor values = without_repeats(call.input(kValues).tensor(), call.input(kValueShape), query);
    return keys.defined() && values.defined() &&
           set_if_defined(call, grouped_attention(query, keys.mT(), values, scoring));
  };
  const Positions factors{kQueryFactor, kKeyFactor, kScoreFactor, kScoreDivisor};
  return or_original(node, target, attempt)
      .reading_on_host(target.device.is_cpu() ? Positions{kKeyShape, kValueShape} : factors);
}

// For the operators that are attention by name.
Attended attend_fused(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options) {
  const int64_t heads = key.size(1);
  const auto is_float = [](const Tensor& x) { return !x.defined() || x.scalar_type() == at::kFloat; };
  const bool applies = is_float(query) && is_float(key) && is_float(value) && is_float(options.bias) &&
                       options.softcap <= 0 && heads > 0 && query.size(1) % heads == 0 && value.size(1) == heads;
  if (!applies) return attend(query, key, value, options);
  const auto scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))));
  const Tensor y = grouped_attention(query, key.mT(), value, {scale, options.bias});
  return y.defined() ? Attended{y} : attend(query, key, value, options);
}

}  // namespace

Attend attention_for(const Target& target) {
  return target.plan == PlanKind::kFast && keeps_types(target) ? attend_fused : attend;
}

void add_fused_attention(Registry& ops) {
  add_fused(ops, "Attention", spelled_attention);
  add_fused(ops, "StandardAttention", [](const Node& node) { return attention_kernel(node, attend_fused); });
}

}  // namespace rushlight::fast
