#include "kernels/attention/attention.h"

#include <ATen/ExpandUtils.h>

#include <cmath>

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

// All heads of one attention.
class Attention {
 public:
  // The keys are not transposed. The rows of the query and of the bias are dense.
  Attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& y, const Scoring& scoring)
      : batch_(query.sizes().slice(0, query.sizes().size() - 2)),
        heads_(element_count(batch_)),
        length_(query.size(-2)),
        key_count_(keys.size(-2)),
        width_(values.size(-1)),
        queries_(query, batch_),
        keys_(keys, batch_),
        values_(values, batch_),
        results_(y, batch_),
        scoring_(scoring),
        has_halves_(keys.scalar_type() == at::kHalf) {
    if (scoring.bias.defined()) biases_.emplace(scoring.bias, batch_);
  }

  // So few queries, as in a step of decoding, cannot be divided. Only they can take keys and values of float16.
  static bool are_few(int64_t queries) { return queries <= kTileRows; }

  void run() const { has_halves_ || (are_few(length_) && key_count_ > kKeysAtOnce) ? by_keys() : by_queries(); }

 private:
  // It is the same for any number of threads, so that the results are too.
  static constexpr int64_t kKeysAtOnce = 192;

  struct Operands {
    RightOperand keys;
    RightOperand values;
    Scratch widened;
  };

  // In multiplications: one product with the keys, one with the values, and an exponential, which is worth 32.
  int64_t cost_of_a_score() const { return 2 * width_ + 32; }

  // Whole tiles of the product, whose scores fill the first-level cache. But not so few that each reading of the keys
  // serves little.
  int64_t queries_at_once() const {
    constexpr int64_t kLeastTiles = 4;
    return std::max(level1_budget() / simd::kWord / key_count_ / kTileRows, kLeastTiles) * kTileRows;
  }

  float* result(int64_t head, int64_t row) const {
    const Matrix rows = results_[head];
    return const_cast<float*>(rows.data) + row * rows.row_stride;
  }

  Interval seen_by(int64_t query, Interval keys) const {
    if (!scoring_.causal) return keys;
    const int64_t end = scoring_.causal->first + query + 1;
    return {std::clamp(end - scoring_.causal->window, keys.begin, keys.end), std::clamp(end, keys.begin, keys.end)};
  }

  // Some queries of a head attend to some of its keys. `divisors` may be null.
  void attend(Operands& operands, const Block& scores, bool nan_to_zero, float* out, int64_t out_stride,
              simd::SoftmaxDivisor* divisors) const {
    const auto& [head, rows, keys] = scores;
    operands.keys.use(keys_.widened_rows(head, keys, operands.widened).transposed(), length_);
    const Scratch weights(rows.size() * keys.size());
    operands.keys.multiply(queries_[head].with_rows(rows), weights.data(), keys.size());
    const Matrix biases = biases_ ? (*biases_)[head].with_rows(rows) : Matrix{};
    for (int64_t i = 0; i < rows.size(); ++i) {
      float* row = weights.data() + i * keys.size();
      const Interval seen = seen_by(rows.begin + i, keys);
      const float* bias = biases_ ? biases.data + i * biases.row_stride + seen.begin : nullptr;
      float* first = std::fill_n(row, seen.begin - keys.begin, 0.0F);
      std::fill(first + seen.size(), row + keys.size(), 0.0F);
      const simd::SoftmaxDivisor divisor =
          simd::rows().softmax(first, first, seen.size(), scoring_.scale, bias, nan_to_zero);
      if (divisors) divisors[i] = divisor;
    }
    operands.values.use(values_.widened_rows(head, keys, operands.widened), length_);
    operands.values.multiply({weights.data(), rows.size(), keys.size(), keys.size(), 1}, out, out_stride);
  }

  void by_queries() const {
    PerThread<Operands> operands;
    const int64_t step = queries_at_once();
    for_each_block({.matrices = heads_,
                    .rows = length_,
                    .cost = key_count_ * cost_of_a_score(),
                    .setup_rows = RightOperand::kSetupRows},
                   [&](const Block& block) {
                     for (int64_t row = block.rows.begin; row < block.rows.end; row += step) {
                       attend(operands.get(),
                              {block.matrix, {row, std::min(row + step, block.rows.end)}, {0, key_count_}},
                              scoring_.nan_to_zero, result(block.matrix, row), results_[0].row_stride, nullptr);
                     }
                   });
  }

  // Each stretch of keys has a softmax of its own, and then counts by its share of the whole divisor.
  void by_keys() const {
    const int64_t stretches = ceil_div(key_count_, kKeysAtOnce);
    const Scratch partial(heads_ * stretches * length_ * width_);
    std::vector<simd::SoftmaxDivisor> divisors(static_cast<size_t>(heads_ * stretches * length_));
    // The time goes into reading the keys and the values.
    parallel_ranges(heads_ * stretches, 2 * kKeysAtOnce * width_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Operands operands;
        const Interval keys{i % stretches * key_count_ / stretches, (i % stretches + 1) * key_count_ / stretches};
        attend(operands, {i / stretches, {0, length_}, keys}, true, partial.data() + i * length_ * width_, width_,
               divisors.data() + i * length_);
      }
    });
    parallel_ranges(heads_ * length_, stretches * width_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i / length_ * stretches * length_ + i % length_;
        merge(result(i / length_, i % length_), partial.data() + first * width_, divisors.data() + first, stretches);
      }
    });
  }

  // The results and the divisors of one query's stretches lie `length_` rows apart.
  void merge(float* out, const float* partial, simd::SoftmaxDivisor* divisors, int64_t stretches) const {
    float highest = -HUGE_VALF;
    for (int64_t i = 0; i < stretches; ++i) highest = std::max(highest, divisors[i * length_].highest);
    float total = 0;
    for (int64_t i = 0; i < stretches; ++i)
      total += divisors[i * length_].sum *= std::exp(divisors[i * length_].highest - highest);
    std::fill_n(out, width_, 0.0F);
    for (int64_t i = 0; i < stretches; ++i, partial += length_ * width_) {
      const float share = (scoring_.nan_to_zero && !(total > 0)) || (scoring_.causal && total == 0)
                              ? 0
                              : divisors[i * length_].sum / total;
#pragma omp simd
      for (int64_t k = 0; k < width_; ++k) out[k] += share * partial[k];
    }
  }

  at::IntArrayRef batch_;
  int64_t heads_;
  int64_t length_;
  int64_t key_count_;
  int64_t width_;
  Matrices queries_;
  Matrices keys_;
  Matrices values_;
  Matrices results_;
  std::optional<Matrices> biases_;
  const Scoring& scoring_;
  bool has_halves_;
};

// The keys are not transposed.
void attend_on_host(const Tensor& query, const Tensor& keys, const Tensor& values, const Tensor& y, Scoring scoring) {
  // Heads with one query each that share their keys and values go as the queries of one head, which reads those once.
  if (query.dim() > 2 && query.size(-2) == 1 && query.size(-3) > 1 && keys.size(-3) == 1 && values.size(-3) == 1 &&
      !scoring.causal) {
    const auto swapped = [](const Tensor& x) { return x.defined() && x.dim() > 2 ? x.transpose(-3, -2) : x; };
    scoring.bias = swapped(scoring.bias);
    attend_on_host(swapped(query), keys, values, swapped(y), std::move(scoring));
    return;
  }
  if (scoring.bias.defined()) scoring.bias = as_rows_of_scores(scoring.bias, keys.size(-2));
  const auto has_rows_of_halves = [](const Tensor& x) { return x.scalar_type() == at::kHalf && x.stride(-1) == 1; };
  const bool keeps_halves =
      Attention::are_few(query.size(-2)) && has_rows_of_halves(keys) && has_rows_of_halves(values);
  const auto readable = [&](const Tensor& x) {
    return keeps_halves || x.scalar_type() == at::kFloat ? x : x.to(at::kFloat);
  };
  Attention(with_dense_rows(query), readable(keys), readable(values), y, scoring).run();
}

}  // namespace

Tensor fused_attention(const Tensor& query, const Tensor& keys, const Tensor& values, const Scoring& scoring) {
  if (!have_shapes_of_attention(query, keys, values, scoring.bias)) return {};
  if (!query.is_cpu())
    return device_attention(query, keys.to(at::kFloat), values.to(at::kFloat), scoring.bias, scoring.scale,
                            scoring.nan_to_zero);
  at::DimVector shape = batch_of(query, query.size(-2), values.size(-1));
  // Heads lie side by side in memory, so that merging them afterwards moves nothing.
  const bool has_heads = query.dim() >= 4;
  if (has_heads) std::rotate(shape.begin() + 1, shape.end() - 2, shape.end() - 1);
  Tensor y = has_heads ? allocate(shape).movedim(1, -2) : allocate(shape);
  attend_on_host(query, keys.mT(), values, y, scoring);
  return y;
}

// The heads that share a key head get an axis of their own.
Tensor grouped_attention(const Tensor& query, const Tensor& keys, const Tensor& values, Scoring scoring) {
  const int64_t heads = keys.size(1);
  if (heads == query.size(1)) return fused_attention(query, keys, values, scoring);
  if (heads == 0 || query.size(1) % heads != 0 || values.size(1) != heads) return {};
  if (Tensor& bias = scoring.bias; bias.defined() && bias.dim() >= 3) {
    if (bias.dim() > 4 || (bias.size(-3) != 1 && bias.size(-3) != query.size(1))) return {};
    bias = bias.size(-3) == 1 ? bias.unsqueeze(-3) : bias.unflatten(-3, {heads, -1});
  }
  const Tensor y = fused_attention(query.unflatten(1, {heads, query.size(1) / heads}), keys.unsqueeze(2),
                                   values.unsqueeze(2), scoring);
  return y.defined() ? y.flatten(1, 2) : y;
}

}  // namespace rushlight::kernels
