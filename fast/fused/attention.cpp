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

Kernel spelled_attention(const Node& node, const Target& target) {
  const auto attempt = [details = *details_of<SpelledAttention>(&node)](Call& call) {
    for (const size_t role : {kQuery, kKeys, kValues, kBias}) {
      if (!call.input(role).is_none() && !is_float(call.input(role))) return false;
    }
    const std::optional<float> scale = joint_scale(call);
    const Tensor& query = call.input(kQuery).tensor();
    if (!scale || !has_rows_along(query, details.axis)) return false;
    const Tensor bias = call.input(kBias).is_none() ? Tensor{} : call.input(kBias).tensor();
    return set_if_defined(call, fused_attention(query, call.input(kKeys).tensor(), call.input(kValues).tensor(), bias,
                                                *scale, details.nan_to_zero));
  };
  const Positions factors{kQueryFactor, kKeyFactor, kScoreFactor, kScoreDivisor};
  return or_original(node, target, attempt).reading_on_host(target.device.is_cpu() ? Positions{} : factors);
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

}  // namespace

Attend attention_for(const Target& target) {
  return target.plan == PlanKind::kFast && keeps_types(target) ? attend_fused : attend;
}

void add_fused_attention(Registry& ops) {
  add_fused(ops, "Attention", spelled_attention);
  add_fused(ops, "StandardAttention", [](const Node& node) { return attention_kernel(node, attend_fused); });
}

}  // namespace rushlight::fast
