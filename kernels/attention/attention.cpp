#include "kernels/attention/attention.h"

#include <ATen/ExpandUtils.h>

#include "kernels/attention/device.h"
#include "kernels/product/batched.h"

namespace rushlight::kernels {
namespace {

constexpr int64_t kTileRows = simd::ProductKernels::kTileRows;

// The batch axes of the query, followed by those of a matrix.
at::DimVector batch_of(const Tensor& query, int64_t rows, int64_t columns) {
  at::DimVector shape(query.sizes().slice(0, query.sizes().size() - 2));
  shape.append({rows, columns});
  return shape;
}

bool have_shapes_of_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& bias) {
  const int64_t rank = query.dim();
  if (rank < 2 || keys.dim() != rank || values.dim() != rank || query.numel() == 0 || keys.numel() == 0 ||
      values.numel() == 0)
    return false;
  const auto fits = [&](const Tensor& x, int64_t rows, int64_t columns) {
    return at::is_expandable_to(x.sizes(), batch_of(query, rows, columns));
  };
  const int64_t key_count = keys.size(-1);
  return keys.size(-2) == query.size(-1) && fits(keys, query.size(-1), key_count) && values.size(-2) == key_count &&
         fits(values, key_count, values.size(-1)) && (!bias.defined() || fits(bias, query.size(-2), key_count));
}

// With an element for each key, side by side.
Tensor as_rows_of_scores(const Tensor& bias, int64_t key_count) {
  const bool is_broadcast = bias.dim() == 0 || bias.size(-1) != key_count;
  return with_dense_rows(is_broadcast ? bias + at::zeros({key_count}, at::kFloat) : bias);
}

// Whole tiles of the product, whose scores fill a first-level cache of 32 KB. But not so few that each reading of the
// keys serves little.
int64_t queries_at_once(int64_t length, int64_t key_count) {
  constexpr int64_t kScoresAtOnce = 8192;
  constexpr int64_t kLeastTiles = 4;
  return std::min(std::max(kScoresAtOnce / key_count / kTileRows, kLeastTiles) * kTileRows, length);
}

// In the units of `parallel_ranges`, where moving one float is worth 8 multiplications. Packing the keys costs as much
// as 8 more queries, and the softmax as much as 32 more columns.
int64_t cost_of_block(int64_t queries, int64_t key_count, int64_t width) {
  return (queries + 8) * key_count * (width + 32) / 8;
}

Tensor host_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& given_bias,
                      float scale, bool nan_to_zero) {
  const at::IntArrayRef batch = query.sizes().slice(0, query.sizes().size() - 2);
  const int64_t length = query.size(-2);
  const int64_t key_count = keys.size(-1);
  const int64_t width = values.size(-1);
  const Tensor bias = given_bias.defined() ? as_rows_of_scores(given_bias, key_count) : given_bias;
  const Tensor rows = with_dense_rows(query);
  // Heads lie side by side in memory, so that merging them afterwards moves nothing.
  const Tensor y = query.dim() == 4 ? allocate({batch[0], length, batch[1], width}).transpose(1, 2)
                                    : allocate(batch_of(query, length, width));
  const Matrices all_queries(rows, batch);
  const Matrices all_keys(keys, batch);
  const Matrices all_values(values, batch);
  const Matrices all_biases(bias.defined() ? bias : y, batch);
  const Matrices all_results(y, batch);
  const int64_t block = queries_at_once(length, key_count);
  const int64_t blocks = ceil_div(length, block);

  parallel_ranges(
      element_count(batch) * blocks, cost_of_block(block, key_count, width), [&](int64_t begin, int64_t end) {
        RightOperand key_operand;
        RightOperand value_operand;
        const Tensor scratch = allocate({block, key_count});
        auto* scores = scratch.data_ptr<float>();
        for (int64_t task = begin; task < end; ++task) {
          const int64_t head = task / blocks;
          const int64_t first = task % blocks * block;
          Matrix queries = all_queries[head];
          queries.data += first * queries.row_stride;
          queries.rows = std::min(block, length - first);
          key_operand.use(all_keys[head], length);
          value_operand.use(all_values[head], length);
          key_operand.multiply(queries, scores, key_count);
          const Matrix biases = all_biases[head];
          for (int64_t row = 0; row < queries.rows; ++row) {
            simd::rows().softmax(scores + row * key_count, scores + row * key_count, key_count, scale,
                                 bias.defined() ? biases.data + (first + row) * biases.row_stride : nullptr,
                                 nan_to_zero);
          }
          const Matrix result = all_results[head];
          value_operand.multiply({scores, queries.rows, key_count, key_count, 1},
                                 const_cast<float*>(result.data) + first * result.row_stride, result.row_stride);
        }
      });
  return y;
}

}  // namespace

Tensor fused_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& bias, float scale,
                       bool nan_to_zero) {
  if (!have_shapes_of_attention(query, keys, values, bias)) return {};
  return (query.is_cpu() ? host_attention : device_attention)(query, keys, values, bias, scale, nan_to_zero);
}

}  // namespace rushlight::kernels
