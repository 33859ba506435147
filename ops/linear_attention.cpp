#include "ops/linear_attention.h"

#include <cmath>

#include "ops/attention.h"
#include "ops/families.h"
#include "ops/linear_algebra.h"

namespace rushlight::ops {
namespace {

// [batch, length, some heads * size] as [batch, heads, length, size]. Neighbouring heads share one if there are fewer.
Tensor spread_over(const Tensor& x, int64_t size, int64_t heads, std::string_view name) {
  require(x.dim() == 3 && size > 0 && x.size(2) > 0 && x.size(2) % size == 0 && heads % (x.size(2) / size) == 0,
          "{} cannot be shared among {} heads", name, heads);
  const int64_t own = x.size(2) / size;
  return split_heads(x, own).unsqueeze(2).expand({-1, -1, heads / own, -1, -1}).flatten(1, 2);
}

// Each head's state is a matrix from keys to values. It fades by `decay`, and then learns one token's value: all of
// it, or under the delta rule a share `beta` of what it does not know yet.
class LinearAttention {
 public:
  explicit LinearAttention(const Node& node)
      : query_heads_(head_count(node, "q_num_heads")),
        heads_(head_count(node, "kv_num_heads")),
        scale_(node.attr("scale", 0.0F)),
        shows_states_(node.has_output(2)) {
    refuse(node, {"state_window"});
    if (node.attr<int64_t>("v_num_heads", 0) != 0) {
      require(query_heads_ == heads_, "v_num_heads needs q_num_heads to equal kv_num_heads");
      heads_ = head_count(node, "v_num_heads");
    }
    const auto rule = node.attr<std::string>("update_rule", "gated_delta");
    is_gated_ = rule == "gated" || rule == "gated_delta";
    is_delta_ = rule == "delta" || rule == "gated_delta";
    require(is_gated_ || is_delta_ || rule == "linear", "'{}' is not a known update_rule", rule);
    require((!is_gated_ || node.has_input(4)) && (!is_delta_ || node.has_input(5)),
            "a gated rule needs decay, and a delta rule beta");
  }

  std::tuple<Tensor, Tensor, Tensor> operator()(const Tensor& q, const Tensor& k, const Tensor& v,
                                                const OptionalTensor& past, const OptionalTensor& decay,
                                                const OptionalTensor& beta) const {
    const at::ScalarType working = at::promote_types(q.scalar_type(), at::kFloat);
    const int64_t key_size = split_heads(q, query_heads_).size(3);
    const int64_t readers = std::max(query_heads_, heads_);
    require(readers % heads_ == 0, "{} query heads cannot share {} states", query_heads_, heads_);
    const auto by_head = [&](const Tensor& x, int64_t size, int64_t heads, std::string_view name) {
      const Tensor spread = spread_over(x.to(working), size, heads, name);
      require(x.size(0) == q.size(0) && x.size(1) == q.size(1), "{} must have the query's batch and length", name);
      return spread;
    };
    const Tensor queries = by_head(q, key_size, readers, "the query").unflatten(1, {heads_, -1});
    const Tensor keys = by_head(k, key_size, heads_, "the key");
    const Tensor values = by_head(v, split_heads(v, heads_).size(3), heads_, "the value");
    const Tensor rates = is_delta_ ? by_head(*beta, 1, heads_, "beta") : Tensor{};
    const Tensor fades =
        is_gated_ ? by_head(*decay, decay->size(-1) == heads_ ? 1 : key_size, heads_, "decay").exp() : Tensor{};
    const Ints shape{q.size(0), heads_, key_size, values.size(3)};
    if (past && past->sizes() != shape) fail("past_state must have the shape {}", describe(shape));

    Tensor state = past ? past->to(working) : at::zeros(shape, keys.options());
    Tensor y = at::empty({q.size(0), q.size(1), readers * values.size(3)}, keys.options());
    const at::ScalarType state_dtype = (past ? *past : q).scalar_type();
    const Tensor states = shows_states_ ? at::empty({q.size(0), q.size(1), heads_, key_size, values.size(3)},
                                                    q.options().dtype(state_dtype))
                                        : Tensor{};
    for (int64_t token = 0; token < q.size(1); ++token) {
      const Tensor key = keys.narrow(2, token, 1);
      Tensor value = values.narrow(2, token, 1);
      if (is_gated_) state = state * fades.narrow(2, token, 1).mT();
      if (is_delta_) value = rates.narrow(2, token, 1) * (value - ops::matmul(key, state));
      state = state.addcmul(key.mT(), value);
      y.select(1, token).copy_(ops::matmul(queries.select(3, token), state).flatten(1));
      if (shows_states_) states.select(1, token).copy_(state);
    }
    y = y * (scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<double>(key_size)));
    return {y.to(q.scalar_type()), state.to(state_dtype), states};
  }

 private:
  int64_t query_heads_;
  int64_t heads_;  // Of the values, and so of the states.
  double scale_;
  bool shows_states_;
  bool is_gated_ = false;
  bool is_delta_ = false;
};

}  // namespace

Kernel causal_conv_with_state(const Node& node) {
  refuse(node, {"channels_last", "input_channel_offset", "input_channels", "state_length", "state_update_capacity",
                "state_window"});
  require(node.attr<int64_t>("ndim", 1) == 1 && node.attr<int64_t>("state_channels_last", 0) != 1,
          "only one spatial axis, after the channels, is supported");
  const auto dilation = node.attr<int64_t>("dilation", 1);
  require(dilation > 0 && dilation < INT32_MAX, "dilation is out of range");
  const auto activation = node.attr<std::string>("activation", "none");
  require(activation == "none" || activation == "silu" || activation == "swish", "'{}' is not a known activation",
          activation);
  return [dilation, is_activated = activation != "none"](const Tensor& x, const Tensor& w, const OptionalTensor& bias,
                                                         const OptionalTensor& past) {
    require(x.dim() == 3 && w.dim() == 3 && w.size(0) == x.size(1) && w.size(1) == 1 && w.size(2) > 0,
            "the input must be [batch, channels, length], and the weight [channels, 1, taps]");
    const int64_t remembered = element_count({w.size(2) - 1, dilation});
    const Ints shape{x.size(0), x.size(1), remembered};
    if (past && past->sizes() != shape) fail("past_state must have the shape {}", describe(shape));
    const Tensor all = past ? at::cat({*past, x}, 2) : pad_constant(x, {remembered, 0});
    Tensor y = all.narrow(2, 0, x.size(2)) * w.select(2, 0);
    for (int64_t tap = 1; tap < w.size(2); ++tap)
      y = y.addcmul(all.narrow(2, tap * dilation, x.size(2)), w.select(2, tap));
    if (bias) y = y + bias->reshape({x.size(1), 1});
    return std::tuple(is_activated ? at::silu(y) : y, all.narrow(2, x.size(2), remembered));
  };
}

Kernel linear_attention(const Node& node) { return LinearAttention(node); }

void add_linear_attention_ops(Registry& ops) {
  ops.add("CausalConvWithState", 27, causal_conv_with_state).carry(Carry::kHalfAsFloat);
  ops.add("LinearAttention", 27, linear_attention);
}

}  // namespace rushlight::ops
