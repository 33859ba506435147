// Padding and cropping.
#include <algorithm>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

enum class Mode : uint8_t { kConstant, kReflect, kEdge, kWrap };

Mode mode_of(const Node& node) {
  return static_cast<Mode>(node.choice("mode", {"constant", "reflect", "edge", "wrap"}));
}

// The element of the axis that a position outside it repeats.
Tensor source_positions(const Tensor& positions, int64_t size, Mode mode) {
  if (mode == Mode::kWrap) return positions.remainder(size);
  if (mode == Mode::kEdge || size == 1) return positions.clamp(0, size - 1);
  return (size - 1) - (positions.remainder(2 * (size - 1)) - (size - 1)).abs();
}

Tensor pad(const Tensor& x, const Ints& amounts, Mode mode, const OptionalTensor& fill) {
  const size_t rank = x.sizes().size();
  Ints shape;
  Tensor kept = x;
  for (size_t i = 0; i < rank; ++i) {
    const int64_t size = x.sizes()[i];
    const auto [low, high] = std::minmax(amounts[i], amounts[rank + i]);
    require(low > INT32_MIN && high < INT32_MAX && size + low + high >= 0, "the pads of axis {} are out of range", i);
    shape.push_back(size + low + high);
    if (low >= 0) continue;
    const int64_t end = std::max<int64_t>(size + std::min<int64_t>(amounts[rank + i], 0), 0);
    kept = kept.slice(static_cast<int64_t>(i), std::max<int64_t>(-amounts[i], 0), end);
  }
  if (mode == Mode::kConstant || element_count(shape) == 0) {
    Tensor result = at::empty(shape, x.options(), x.suggest_memory_format());
    fill && fill->numel() > 0 ? result.copy_(fill->reshape({})) : result.zero_();
    if (kept.numel() == 0) return result;
    Tensor inside = result;
    for (size_t i = 0; i < rank; ++i)
      inside = inside.narrow(static_cast<int64_t>(i), std::max<int64_t>(amounts[i], 0), kept.sizes()[i]);
    inside.copy_(kept);
    return result;
  }
  require(kept.numel() > 0, "an empty axis has no element to repeat");
  for (size_t i = 0; i < rank; ++i) {
    if (shape[i] == kept.sizes()[i]) continue;
    const Tensor positions = at::arange(shape[i], x.options().dtype(at::kLong)) - std::max<int64_t>(amounts[i], 0);
    kept = kept.index_select(static_cast<int64_t>(i), source_positions(positions, kept.sizes()[i], mode));
  }
  return kept;
}

Ints amounts_for_all_axes(const Ints& amounts, const std::optional<Ints>& axes, int64_t rank) {
  const Ints padded = axes ? normalize_axes(*axes, rank) : axis_range(0, rank);
  require(amounts.size() == 2 * padded.size(), "pads must have {} elements, not {}", 2 * padded.size(), amounts.size());
  Ints all(static_cast<size_t>(2 * rank));
  for (size_t i = 0; i < padded.size(); ++i) {
    all[static_cast<size_t>(padded[i])] = amounts[i];
    all[static_cast<size_t>(rank + padded[i])] = amounts[padded.size() + i];
  }
  return all;
}

Kernel pad_1(const Node& node) {
  return [amounts = node.attr<Ints>(node.opset == 1 ? "paddings" : "pads"), mode = mode_of(node),
          fill = at::scalar_tensor(node.attr<float>("value"), at::kFloat)](const Tensor& x) {
    return pad(x, amounts_for_all_axes(amounts, {}, x.dim()), mode, upload(fill, x.device()));
  };
}

Kernel pad_11(const Node& node) {
  return [mode = mode_of(node)](const Tensor& x, const Ints& amounts, const OptionalTensor& fill,
                                const std::optional<Ints>& axes) {
    return pad(x, amounts_for_all_axes(amounts, axes, x.dim()), mode, fill);
  };
}

// The odd element is added to, or taken from, the end.
Kernel center_crop_pad(const Node& node) {
  return [axes = node.optional_attr<Ints>("axes")](const Tensor& x, const Ints& shape) {
    const Ints resized = axes ? normalize_axes(*axes, x.dim()) : axis_range(0, x.dim());
    require(shape.size() == resized.size(), "shape must have {} elements", resized.size());
    element_count(shape);
    Ints amounts(2 * shape.size());
    for (size_t i = 0; i < shape.size(); ++i) {
      const int64_t growth = shape[i] - x.size(resized[i]);
      amounts[i] = growth / 2;
      amounts[shape.size() + i] = growth - growth / 2;
    }
    return pad(x, amounts_for_all_axes(amounts, resized, x.dim()), Mode::kConstant, {});
  };
}

// Retired. `border` is left, top, right, bottom; `scale`, if given, is the height and width to keep.
Kernel crop(const Node& node) {
  const auto border = node.attr<Ints>("border");
  const auto kept = node.attr<Ints>("scale", {});
  require(border.size() == 4 && (kept.empty() || kept.size() == 2), "border needs four elements, and scale two");
  require(std::ranges::min(border) >= 0 && std::ranges::max(border) < INT32_MAX, "a border is out of range");
  return [=](const Tensor& x) {
    require(x.dim() == 4, "the input must have rank 4");
    const int64_t height = kept.empty() ? x.size(2) - border[1] - border[3] : kept[0];
    const int64_t width = kept.empty() ? x.size(3) - border[0] - border[2] : kept[1];
    return x.narrow(2, border[1], height).narrow(3, border[0], width);
  };
}

}  // namespace

void add_pad_ops(Registry& ops) {
  ops.add("CenterCropPad", 18, center_crop_pad).carry(Carry::kBits);
  ops.add("Crop", 1, crop).depends_on(Dependence::kInputs);
  ops.add("Pad", 1, pad_1);
  ops.add("Pad", 11, pad_11).carry(Carry::kBits);
}

}  // namespace rushlight::ops
