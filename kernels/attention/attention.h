// Attention in one kernel, so that the scores never leave the cache.
#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// Query i stands at position `first` + i, and sees the latest `window` keys up to its own.
struct CausalMask {
  int64_t first = 0;
  int64_t window = INT64_MAX;
};

/// How products of queries and keys become weights.
struct Scoring {
  float scale = 1;
  Tensor bias;  ///< It may be undefined.
  bool nan_to_zero = false;
  std::optional<CausalMask> causal;  ///< Only on the host. A query that it leaves no key gives zeros.
};

/// softmax(query * keys * scale + bias) * values, where the keys are already transposed. Keys and values may be of
/// 16 bits. The result is undefined if the shapes are not those of attention.
Tensor fused_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Scoring& scoring);
/// The same on [batch, heads, rows, columns], where several heads of the query may share one of the keys and values.
Tensor grouped_attention(const Tensor& query, const Tensor& keys, const Tensor& values, Scoring scoring);

}  // namespace rushlight::kernels
