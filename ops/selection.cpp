// Operators that pick elements by their values.
#include <algorithm>
#include <numeric>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

// Equal values are listed by rising index, which only a stable sort guarantees.
std::tuple<Tensor, Tensor> top_k(const Tensor& x, int64_t k, int64_t axis, bool largest) {
  const int64_t size = x.size(normalize_axis(axis, x.dim()));
  require(k >= 0 && k <= size, "k is {}, but the axis has {} elements", k, size);
  if (k < size && x.is_cpu()) {
    const auto [values, indices] = x.topk(k + 1, axis, largest);
    const Tensor ahead = values.narrow(axis, 0, k);
    const Tensor behind = values.narrow(axis, 1, k);
    if ((largest ? ahead > behind : ahead < behind).all().item<bool>()) return {ahead, indices.narrow(axis, 0, k)};
  }
  const auto [values, indices] = x.sort(/*stable=*/true, axis, largest);
  return {values.narrow(axis, 0, k), indices.narrow(axis, 0, k)};
}

Kernel top_k_1(const Node& node) {
  return [k = node.attr<int64_t>("k"), axis = node.attr<int64_t>("axis")](const Tensor& x) {
    return top_k(x, k, axis, true);
  };
}

Kernel top_k_10(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), largest = node.attr<int64_t>("largest", 1) != 0](
             const Tensor& x, int64_t k) { return top_k(x, k, axis, largest); };
}

Kernel compress(const Node& node) {
  return [axis = node.optional_attr<int64_t>("axis")](const Tensor& x, const Tensor& condition) {
    require(condition.dim() == 1, "the condition must have rank 1");
    const Tensor source = axis ? x : x.flatten();
    const int64_t position = normalize_axis(axis.value_or(0), source.dim());
    return source.index_select(position, wrap_indices(condition.nonzero().flatten(), source.size(position)));
  };
}

// Integers that sort as the elements do. Both zeros are one value, and so are all NaNs, which sort last.
Tensor sort_keys(const Tensor& x) {
  if (x.is_complex()) return sort_keys(at::view_as_real(x));
  if (!x.is_floating_point()) return x.to(at::kLong);
  const Tensor bits = (x.detach().to(at::kDouble) + 0.0).view(at::kLong);
  return at::where(bits < 0, bits.bitwise_xor(INT64_MAX), bits).masked_fill(x.isnan(), INT64_MAX);
}

Kernel unique(const Node& node) {
  return [axis = node.optional_attr<int64_t>("axis"), sorted = node.flag("sorted")](const Tensor& x) {
    const Tensor source = axis ? x : x.flatten();
    const int64_t position = normalize_axis(axis.value_or(0), source.dim());
    const Tensor table = flatten_at(sort_keys(source.movedim(position, 0)), 1);
    const Ints keys = to_ints(table);
    const auto key = [&, width = table.size(1)](int64_t row) {
      return std::span(keys.data() + row * width, static_cast<size_t>(width));
    };
    Ints order = axis_range(0, table.size(0));
    std::ranges::stable_sort(order, std::ranges::lexicographical_compare, key);

    std::vector<std::span<const int64_t>> groups;
    for (auto first = order.begin(); first != order.end();) {
      const auto last =
          std::find_if(first, order.end(), [&](int64_t row) { return !std::ranges::equal(key(row), key(*first)); });
      groups.emplace_back(std::exchange(first, last), last);
    }
    if (!sorted) std::ranges::sort(groups, {}, [](const auto& group) { return group.front(); });
    Ints firsts;
    Ints inverse(order.size());
    Ints counts;
    for (const auto& group : groups) {
      for (const int64_t row : group) inverse[static_cast<size_t>(row)] = std::ssize(firsts);
      firsts.push_back(group.front());
      counts.push_back(std::ssize(group));
    }
    const auto beside_input = [&](const Ints& values) { return upload(int_tensor(values), x.device()); };
    return std::tuple(source.index_select(position, beside_input(firsts)), beside_input(firsts), beside_input(inverse),
                      beside_input(counts));
  };
}

}  // namespace

void add_selection_ops(Registry& ops) {
  ops.add("Compress", 9, compress).carry(Carry::kBits).depends_on(Dependence::kInputValues);
  ops.add("NonZero", 9, [](const Tensor& x) { return x.nonzero().t(); })
      .carry(Carry::kBits)
      .depends_on(Dependence::kInputValues);
  ops.add("TopK", 1, top_k_1);
  ops.add("TopK", 10, top_k_10).carry(Carry::kOrder);
  ops.add("Unique", 11, unique).carry(Carry::kOrder).depends_on(Dependence::kInputValues);
}

}  // namespace rushlight::ops
