// Reductions and running totals.
#include <algorithm>

#include "ops/common.h"
#include "ops/families.h"

namespace rushlight::ops {
namespace {

// Reduces the given axes, at least one, to size 1.
using Reduce = Tensor (*)(const Tensor&, at::IntArrayRef);

int64_t reduced_count(const Tensor& x, at::IntArrayRef axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= x.size(axis);
  return count;
}

Tensor sum(const Tensor& x, at::IntArrayRef axes) { return x.sum(axes, true, x.scalar_type()); }
Tensor sum_square(const Tensor& x, at::IntArrayRef axes) { return sum(x * x, axes); }
Tensor l2(const Tensor& x, at::IntArrayRef axes) { return sum_square(x, axes).sqrt(); }
Tensor log_sum(const Tensor& x, at::IntArrayRef axes) { return sum(x, axes).log(); }
Tensor log_sum_exp(const Tensor& x, at::IntArrayRef axes) { return at::logsumexp(x, axes, true); }

Tensor l1(const Tensor& x, at::IntArrayRef axes) {
  const Tensor magnitude = is_unsigned(x.scalar_type()) ? x : x.abs();
  return carried(Carry::kBits, magnitude, [&](const Tensor& bits) { return sum(bits, axes); }).tensor();
}

Tensor product(const Tensor& x, at::IntArrayRef axes) {
  Tensor result = x;
  for (const int64_t axis : axes) result = result.prod(axis, true, x.scalar_type());
  return result;
}

Tensor mean(const Tensor& x, at::IntArrayRef axes) {
  if (x.is_floating_point()) return mean_over(x, axes);
  const int64_t count = std::max<int64_t>(reduced_count(x, axes), 1);
  // Quotients and remainders are summed apart, so that nothing overflows. The result is truncated.
  const auto exact_mean = [&](const Tensor& ordered) {
    const Tensor wide = ordered.to(at::kLong);
    const Tensor rest = sum(wide.remainder(count), axes);
    const Tensor floor = sum(wide.floor_divide(count), axes) + rest.floor_divide(count);
    const Tensor result = is_unsigned(x.scalar_type()) ? floor : floor + ((floor < 0) & (rest.remainder(count) != 0));
    return result.to(ordered.scalar_type());
  };
  return x.numel() == 0 ? at::zeros(x.to(at::kBool).sum(axes, true).sizes(), x.options())
                        : carried(Carry::kOrder, x, exact_mean).tensor();
}

// The maximum of nothing is the lowest value of the type, and the minimum its highest.
at::Scalar limit(at::ScalarType dtype, bool highest) {
  if (is_real(dtype)) return highest ? kInfinity : -kInfinity;
  require(!at::isComplexType(dtype), "complex numbers have no order");
  if (dtype == at::kBool) return highest;
  if (dtype == at::kByte) return highest ? UINT8_MAX : 0;
  return (highest ? INT64_MAX : INT64_MIN) >> (64 - bit_width(dtype));
}

template <bool kMax>
Tensor extreme(const Tensor& x, at::IntArrayRef axes) {
  if (x.numel() == 0) return at::full_like(sum(x, axes), limit(x.scalar_type(), !kMax));
  return kMax ? x.amax(axes, true) : x.amin(axes, true);
}

auto reduction(Reduce reduce) {
  return [reduce](const Node& node) -> Kernel {
    return [reduce, fixed = node.attr<Ints>("axes", {}), keep = node.flag("keepdims"),
            none_if_empty = node.flag("noop_with_empty_axes")](const Tensor& x, const std::optional<Ints>& given) {
      Ints axes = given.value_or(fixed);
      for (int64_t& axis : axes) axis = normalize_axis(axis, x.dim());
      std::ranges::sort(axes);
      axes.erase(std::ranges::unique(axes).begin(), axes.end());
      if (axes.empty() && !none_if_empty) axes = axis_range(0, x.dim());
      // Over no axis, each element is reduced alone: ReduceL2 still gives its magnitude.
      if (axes.empty()) return reduce(x.unsqueeze(0), {0}).squeeze(0);
      const Tensor result = reduce(x, axes);
      return keep ? result : result.squeeze(axes);
    };
  };
}

template <bool kMax>
Kernel arg_extreme(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), keep = node.flag("keepdims"),
          last = node.flag("select_last_index")](const Tensor& x) {
    const int64_t size = x.size(normalize_axis(axis, x.dim()));
    require(size > 0, "axis {} is empty", axis);
    const Tensor searched = last ? x.flip(axis) : x;
    const Tensor index = kMax ? searched.argmax(axis, keep) : searched.argmin(axis, keep);
    return last ? size - 1 - index : index;
  };
}

template <bool kProduct>
Kernel cumulative(const Node& node) {
  return [exclusive = node.flag("exclusive"), reverse = node.flag("reverse")](const Tensor& x, int64_t axis) {
    const int64_t size = x.size(normalize_axis(axis, x.dim()));
    Tensor terms = reverse ? x.flip(axis) : x;
    if (exclusive && size > 0) {
      terms = at::cat({at::full_like(x.narrow(axis, 0, 1), kProduct ? 1 : 0), terms.narrow(axis, 0, size - 1)}, axis);
    }
    const Tensor totals = kProduct ? terms.cumprod(axis, x.scalar_type()) : terms.cumsum(axis, x.scalar_type());
    return reverse ? totals.flip(axis) : totals;
  };
}

// In double, since a float total stops growing when the terms are small beside it.
Kernel log_cumulative_sum_exp(const Node& node) {
  return [axis = node.attr<int64_t>("axis")](const Tensor& x) {
    return convert(x.to(at::kDouble).logcumsumexp(normalize_axis(axis, x.dim())), x.scalar_type());
  };
}

}  // namespace

void add_reduction_ops(Registry& ops) {
  constexpr Carry kWrapping = Carry::kBits | Carry::kHalfAsFloat;
  ops.add("ArgMax", 1, arg_extreme<true>).carry(Carry::kOrder);
  ops.add("ArgMin", 1, arg_extreme<false>).carry(Carry::kOrder);
  ops.add("CumProd", 26, cumulative<true>).carry(kWrapping);
  ops.add("CumSum", 11, cumulative<false>).carry(kWrapping);
  ops.add("LogCumSumExp", 29, log_cumulative_sum_exp);
  ops.add("ReduceL1", 1, reduction(l1)).carry(Carry::kHalfAsFloat);
  ops.add("ReduceL2", 1, reduction(l2)).carry(kAsReal);
  ops.add("ReduceLogSum", 1, reduction(log_sum)).carry(kAsReal);
  ops.add("ReduceLogSumExp", 1, reduction(log_sum_exp)).carry(kAsReal);
  ops.add("ReduceMax", 1, reduction(extreme<true>)).carry(Carry::kOrder);
  ops.add("ReduceMean", 1, reduction(mean)).carry(Carry::kHalfAsFloat);
  ops.add("ReduceMin", 1, reduction(extreme<false>)).carry(Carry::kOrder);
  ops.add("ReduceProd", 1, reduction(product)).carry(kWrapping);
  ops.add("ReduceSum", 1, reduction(sum)).carry(kWrapping);
  ops.add("ReduceSumSquare", 1, reduction(sum_square)).carry(kWrapping);
}

}  // namespace rushlight::ops
