#pragma once

#include "ops/common.h"

namespace rushlight::ops {

/// 0, 1, ..., count - 1 on the device of `like`.
Tensor positions(int64_t count, const Tensor& like);
/// A required attribute that counts heads.
int64_t head_count(const Node& node, const std::string& key);

/// [batch, length, heads * size] to [batch, heads, length, size], and back.
Tensor split_heads(const Tensor& x, int64_t heads);
Tensor merge_heads(const Tensor& x);

struct AttentionOptions {
  std::optional<double> scale;  ///< 1 / sqrt(head size) if absent.
  double softcap = 0;
  Tensor bias;  ///< Added to the scores, if it is defined.
  std::optional<at::ScalarType> softmax_dtype;
};

/// The result, and the scores after each step on the way to it.
struct Attended {
  Tensor y;
  std::array<Tensor, 4> scores;  ///< Scaled, capped, biased, normalized.
};

/// Scaled dot-product attention on [batch, heads, length, size]. Keys and values may have fewer heads.
Attended attend(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options);

using Attend = Attended (*)(const Tensor& query, const Tensor& key, const Tensor& value,
                            const AttentionOptions& options);
/// What `core` gives, but a query whose bias hides every key gives zeros, where its softmax would be NaN.
Attended attend_or_zero(Attend core, const Tensor& query, const Tensor& key, const Tensor& value,
                        AttentionOptions options);
/// The standard Attention operator around a function that does what `attend` does.
Kernel attention_kernel(const Node& node, Attend core);

/// 0 where `allowed` holds and `blocked` elsewhere, in the type of `like`.
Tensor mask_to_bias(const Tensor& allowed, const Tensor& like, double blocked = -kInfinity);

/// Rotates pairs among the first `2 * cos.size(-1)` features of x. `cos` and `sin` broadcast.
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved);
/// The same for [batch, heads, length, size], by the rows of the tables that `ids`, [batch or 1, length], names.
Tensor rotate_by_position(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& ids, bool interleaved);

}  // namespace rushlight::ops
