// Faster kernels for single standard operators on floats: MatMul without weights, softmaxes, Concat, Transpose.
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "ops/fast/batched.h"
#include "ops/fast/image.h"

namespace rushlight::ops::fast {
namespace {

bool batched_product(Call& call) {
  if (!is_float(call.input(0)) || !is_float(call.input(1))) return false;
  const Tensor& a = call.input(0).tensor();
  const Tensor& b = call.input(1).tensor();
  if (a.dim() < 2 || b.dim() < 2 || a.size(-1) != b.size(-2) || a.numel() == 0 || b.numel() == 0) return false;
  const auto leading = [](const Tensor& x) { return x.sizes().slice(0, x.sizes().size() - 2); };
  const at::DimVector batch = at::infer_size_dimvector(leading(a), leading(b));
  const int64_t rows = a.size(-2);
  const int64_t columns = b.size(-1);
  at::DimVector shape = batch;
  shape.append({rows, columns});
  const Tensor y = allocate(shape);
  const Tensor left = with_dense_rows(a);
  const Matrices lefts(left, batch);
  const Matrices rights(b, batch);
  parallel_ranges(element_count(batch), (rows + 8) * columns * a.size(-1) / 8, [&](int64_t begin, int64_t end) {
    RightOperand right;
    for (int64_t i = begin; i < end; ++i) {
      right.use(rights[i], rows);
      right.multiply(lefts[i], y.data_ptr<float>() + i * rows * columns, columns);
    }
  });
  call.set(0, y);
  return true;
}

// For an operator that treats each row of the last axis alone, if `axis` names that.
Kernel over_rows(const Node& node, const Target& target,
                 void (*function)(float* out, const float* row, int64_t count)) {
  return or_original(node, target, [function, axis = node.attr<int64_t>("axis")](Call& call) {
    const Tensor& given = call.input(0).tensor();
    if (given.scalar_type() != at::kFloat || given.dim() == 0 || given.numel() == 0 ||
        (axis != -1 && axis != given.dim() - 1))
      return false;
    const Tensor x = dense(given);
    const Tensor y = allocate(x.sizes());
    const int64_t width = x.size(-1);
    parallel_ranges(x.numel() / width, 4 * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        function(y.data_ptr<float>() + row * width, floats(x) + row * width, width);
    });
    call.set(0, y);
    return true;
  });
}

Kernel softmax(const Node& node, const Target& target) {
  return over_rows(node, target, [](float* out, const float* row, int64_t count) {
    simd::rows().softmax(out, row, count, 1, nullptr, false);
  });
}

Kernel log_softmax(const Node& node, const Target& target) { return over_rows(node, target, simd::rows().log_softmax); }

// Into pooled memory, on several threads, and channels-last if its first input is, or is a slice of such an image.
Kernel concat(const Node& node, const Target& target) {
  return or_original(node, target, [given_axis = node.attr<int64_t>("axis", 1)](Call& call) {
    // An empty part may have any shape, and so cannot say what the result's is.
    if (!is_float(call.input(0)) || call.input(0).tensor().numel() == 0) return false;
    const Tensor& first = call.input(0).tensor();
    const auto axis = static_cast<size_t>(normalize_axis(given_axis, first.dim()));
    const bool by_pixel = axis == 1 && first.dim() >= 3 && first.stride(1) == 1 && !first.is_contiguous();
    at::DimVector shape(first.sizes());
    int64_t total = 0;
    Tensors parts;
    for (size_t i = 0; i < call.input_count(); ++i) {
      if (!is_float(call.input(i)) || call.input(i).tensor().dim() != first.dim()) return false;
      const Tensor& part = call.input(i).tensor();
      total += shape[axis] = part.sizes()[axis];
      if (part.sizes() != shape) return false;
      parts.push_back(by_pixel ? to_channels_last(part) : dense(part));
    }
    shape[axis] = total;
    const Tensor y = by_pixel ? allocate_channels_last(shape) : allocate(shape);
    const int64_t inner = by_pixel ? 1 : element_count(y.sizes().slice(axis + 1));
    parallel_ranges(y.numel() / (total * inner), 2 * total * inner, [&](int64_t begin, int64_t end) {
      float* out = y.data_ptr<float>() + begin * total * inner;
      for (int64_t row = begin; row < end; ++row) {
        for (const Tensor& part : parts) {
          const int64_t count = part.sizes()[axis] * inner;
          out = std::copy_n(static_cast<const float*>(part.const_data_ptr()) + row * count, count, out);
        }
      }
    });
    call.set(0, y);
    return true;
  });
}

bool swaps_groups(const Node& node) { return node.attr<Ints>("perm", {}) == Ints{0, 2, 1, 3, 4}; }

// The Transpose of a channel shuffle, written so that the Reshape after it is a channels-last view.
bool shuffle_channels(Call& call) {
  const Tensor& x = call.input(0).tensor();
  if (x.scalar_type() != at::kFloat || x.dim() != 5 || x.numel() == 0 || !x.permute({0, 3, 4, 1, 2}).is_contiguous())
    return false;
  const int64_t groups = x.size(1);
  const int64_t members = x.size(2);
  const Tensor y = allocate({x.size(0), x.size(3), x.size(4), members, groups});
  parallel_ranges(x.numel() / (groups * members), 4 * groups * members, [&](int64_t begin, int64_t end) {
    const float* in = floats(x) + begin * groups * members;
    float* out = y.data_ptr<float>() + begin * groups * members;
    for (int64_t pixel = begin; pixel < end; ++pixel, out += groups * members) {
      for (int64_t group = 0; group < groups; ++group) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < members; ++i) out[i * groups + group] = *in++;
      }
    }
  });
  call.set(0, y.permute({0, 3, 4, 1, 2}));
  return true;
}

}  // namespace

void add_tensor_ops(Registry& ops) {
  add_fused(ops, "MatMul",
            [](const Node& node, const Target& target) { return or_original(node, target, batched_product); });
  add_fused(ops, "Softmax", softmax);
  add_fused(ops, "LogSoftmax", log_softmax);
  add_fused(ops, "Concat", concat);
  for (const char* name : {"MatMul", "Softmax", "LogSoftmax", "Concat"}) add_cpu_rule(ops, wrap_in(name, {name}));
  add_fused(ops, "ShuffleChannels",
            [](const Node& node, const Target& target) { return or_original(node, target, shuffle_channels); });
  add_cpu_rule(ops, wrap_in("ShuffleChannels", {"Transpose"}, swaps_groups));
}

}  // namespace rushlight::ops::fast
