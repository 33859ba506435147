// Operators that rearrange a tensor without looking at its elements.
#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>

#include <algorithm>
#include <numeric>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/memory.h"

namespace rushlight::ops {
namespace {

Kernel shape(const Node& node) {
  return [start = node.attr<int64_t>("start", 0), end = node.attr<int64_t>("end", INT64_MAX)](const Value& x) {
    const at::IntArrayRef sizes = x.shape();
    const auto rank = std::ssize(sizes);
    const auto clamp = [&](int64_t axis) {
      return static_cast<size_t>(std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
    };
    return int_tensor(sizes.slice(clamp(start), std::max(clamp(end), clamp(start)) - clamp(start)));
  };
}

Tensor reshape(const Tensor& x, Ints shape, bool allow_zero) {
  for (size_t i = 0; i < shape.size() && !allow_zero; ++i) {
    if (shape[i] != 0) continue;
    require(i < x.sizes().size(), "a 0 at position {} of the shape has no input dimension to copy", i);
    shape[i] = x.sizes()[i];
  }
  at::DimVector stated(shape.begin(), shape.end());
  std::ranges::replace(stated, -1, 1);
  element_count(stated);  // ATen lets their product overflow.
  if (x.is_contiguous() || !x.is_cpu()) return x.reshape(shape);
  const at::DimVector sizes = at::infer_size_dv(shape, x.numel());
  const bool is_view = at::detail::computeStride(x.sizes(), x.strides(), sizes).has_value();
  return (is_view ? x : allocate(x.sizes(), x.scalar_type()).copy_(x))
      .view(sizes);  // Pooled memory has no page faults.
}

Kernel reshape_1(const Node& node) {
  return [shape = node.attr<Ints>("shape")](const Tensor& x) { return reshape(x, shape, false); };
}

Kernel reshape_5(const Node& node) {
  return [allow_zero = node.flag("allowzero")](const Tensor& x, Ints shape) {
    return reshape(x, std::move(shape), allow_zero);
  };
}

Kernel flatten(const Node& node) {
  return [axis = node.attr<int64_t>("axis")](const Tensor& x) { return flatten_at(x, axis); };
}

Tensor squeeze(const Tensor& x, const std::optional<Ints>& axes) {
  if (!axes) return x.squeeze();
  const Ints removed = normalize_axes(*axes, x.dim());
  for (const int64_t axis : removed) require(x.size(axis) == 1, "axis {} does not have size 1", axis);
  return x.squeeze(removed);
}

Kernel squeeze_1(const Node& node) {
  return [axes = node.attr<Ints>("axes", {})](const Tensor& x) {
    return axes.empty() ? x.squeeze() : ops::squeeze(x, axes);
  };
}

Tensor unsqueeze(const Tensor& x, const Ints& axes) {
  Ints added = normalize_axes(axes, x.dim() + std::ssize(axes));
  std::ranges::sort(added);
  return std::accumulate(added.begin(), added.end(), x,
                         [](const Tensor& y, int64_t axis) { return y.unsqueeze(axis); });
}

Kernel unsqueeze_1(const Node& node) {
  return [axes = node.attr<Ints>("axes")](const Tensor& x) { return unsqueeze(x, axes); };
}

Kernel transpose(const Node& node) {
  return [order = node.optional_attr<Ints>("perm")](const Tensor& x) {
    if (order) {
      require(std::ssize(*order) == x.dim(), "perm has {} axes", order->size());
      return x.permute(*order);
    }
    Ints reversed = axis_range(0, x.dim());
    std::ranges::reverse(reversed);
    return x.permute(reversed);
  };
}

Tensor expand(const Tensor& x, const Ints& shape) {
  element_count(shape);
  return x.expand(at::infer_size_dimvector(x.sizes(), shape));
}

Tensor tile_6(const Tensor& x, const Ints& repeats) {
  require(std::ssize(repeats) == x.dim(), "repeats has {} elements", repeats.size());
  element_count(repeats);
  return x.repeat(repeats);
}

Tensor tile_1(const Tensor& x, int64_t tiles, int64_t axis) {
  Ints repeats(x.sizes().size(), 1);
  repeats[static_cast<size_t>(normalize_axis(axis, x.dim()))] = tiles;
  return tile_6(x, repeats);
}

Kernel concat(const Node& node) {
  return [axis = node.attr<int64_t>("axis", 1)](const Tensors& parts) { return join_along(parts, axis); };
}

Kernel split(const Node& node) {
  const auto count = static_cast<int64_t>(node.outputs.size());
  require(count > 0 && node.attr<int64_t>("num_outputs", count) == count,
          "num_outputs differs from the number of outputs");
  return [count, axis = node.attr<int64_t>("axis", 0), fixed = node.attr<Ints>("split", {}),
          may_be_uneven = node.opset >= 18](const Tensor& x, const std::optional<Ints>& given) {
    const int64_t size = x.size(normalize_axis(axis, x.dim()));
    Ints sizes = given && !given->empty() ? *given : fixed;
    if (sizes.empty()) {
      require(may_be_uneven || size % count == 0, "an axis of size {} does not split into {} equal parts", size, count);
      const int64_t part = ceil_div(size, count);
      for (int64_t i = 0; i < count; ++i) sizes.push_back(std::clamp<int64_t>(size - i * part, 0, part));
    }
    require(std::ssize(sizes) == count, "split has {} elements for {} outputs", sizes.size(), count);
    return x.split_with_sizes(sizes, axis);
  };
}

int64_t block_size(const Node& node) {
  const auto size = node.attr<int64_t>("blocksize");
  require(size > 0 && size <= INT32_MAX, "blocksize {} is out of range", size);
  return size;
}

bool has_channels_outermost(const Node& node) {
  return node.attributes.contains("mode") && node.choice("mode", {"DCR", "CRD"}) == 1;
}

Kernel depth_to_space(const Node& node) {
  return [b = block_size(node), channels_outermost = has_channels_outermost(node)](const Tensor& x) {
    require(x.dim() == 4 && x.size(1) % (b * b) == 0, "the input needs rank 4 and a multiple of {} channels", b * b);
    const int64_t c = x.size(1) / (b * b);
    const Tensor blocks = channels_outermost ? x.unflatten(1, {c, b, b}).permute({0, 1, 4, 2, 5, 3})
                                             : x.unflatten(1, {b, b, c}).permute({0, 3, 4, 1, 5, 2});
    return blocks.reshape({x.size(0), c, x.size(2) * b, x.size(3) * b});
  };
}

Kernel space_to_depth(const Node& node) {
  return [b = block_size(node), channels_outermost = has_channels_outermost(node)](const Tensor& x) {
    require(x.dim() == 4 && x.size(2) % b == 0 && x.size(3) % b == 0,
            "the input needs rank 4 and sides that {} divides", b);
    const Tensor blocks = x.reshape({x.size(0), x.size(1), x.size(2) / b, b, x.size(3) / b, b});
    return (channels_outermost ? blocks.permute({0, 1, 3, 5, 2, 4}) : blocks.permute({0, 3, 5, 1, 2, 4})).flatten(1, 3);
  };
}

Kernel trilu(const Node& node) {
  return [upper = node.flag("upper")](const Tensor& x, std::optional<int64_t> k) {
    require(x.dim() >= 2, "the input must have rank 2 or more");
    const int64_t diagonal = std::clamp(k.value_or(0), -x.size(-2) - 1, x.size(-1) + 1);
    return upper ? x.triu(diagonal) : x.tril(diagonal);
  };
}

}  // namespace

void add_shape_ops(Registry& ops) {
  ops.add("Identity", 1, [](Call& call) { call.set(0, call.take(0)); }).runs_on(Placement::kAnywhere);
  ops.add("Shape", 1, shape).depends_on(Dependence::kInputShapes).runs_on(Placement::kAnywhere);
  ops.add("Size", 1, [](const Value& x) { return int_scalar(element_count(x.shape())); })
      .depends_on(Dependence::kInputShapes)
      .runs_on(Placement::kAnywhere);

  ops.add("Concat", 1, concat).carry(Carry::kBits);
  ops.add("DepthToSpace", 1, depth_to_space).carry(Carry::kBits);
  ops.add("Expand", 8, expand).carry(Carry::kBits);
  ops.add("Flatten", 1, flatten).carry(Carry::kBits);
  ops.add("Reshape", 1, reshape_1).carry(Carry::kBits);
  ops.add("Reshape", 5, reshape_5).carry(Carry::kBits);
  ops.add("SpaceToDepth", 1, space_to_depth).carry(Carry::kBits);
  ops.add("Split", 1, split).carry(Carry::kBits);
  ops.add("Squeeze", 1, squeeze_1).carry(Carry::kBits);
  ops.add("Squeeze", 13, squeeze).carry(Carry::kBits);
  ops.add("Tile", 1, tile_1).carry(Carry::kBits);
  ops.add("Tile", 6, tile_6).carry(Carry::kBits);
  ops.add("Transpose", 1, transpose).carry(Carry::kBits);
  ops.add("Trilu", 14, trilu).carry(Carry::kBits);
  ops.add("Unsqueeze", 1, unsqueeze_1).carry(Carry::kBits);
  ops.add("Unsqueeze", 13, unsqueeze).carry(Carry::kBits);
}

}  // namespace rushlight::ops
