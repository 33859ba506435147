// Resize and its forerunner Upsample, one axis at a time.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/cast.h"
#include "ops/families.h"
#include "ops/interpolation.h"
#include "ops/plain_operators.h"
#include "rushlight/device.h"
#include "rushlight/plan.h"
#include "rushlight/shape_cache.h"

namespace rushlight::ops {
namespace {

enum class Mode : uint8_t { kNearest, kLinear, kCubic };
enum class Coordinates : uint8_t {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kAlignCorners,
  kAsymmetric,
  kTfHalfPixel,
  kCrop
};
enum class Rounding : uint8_t { kPreferFloor, kPreferCeil, kFloor, kCeil, kByDirection };
enum class Aspect : uint8_t { kStretch, kNotLarger, kNotSmaller };

struct Axis {
  int64_t index = 0;
  int64_t input = 0;
  int64_t output = 0;
  std::optional<double> given_scale;
  double roi_start = 0;
  double roi_end = 1;

  double scale() const { return given_scale.value_or(static_cast<double>(output) / static_cast<double>(input)); }
};

Tensor resample(const Tensor& x, int64_t axis, const Taps& taps) {
  const Tensor sources = upload(taps.sources, x.device());
  if (!taps.weights.defined()) return x.index_select(axis, sources[0]);
  const Tensor weights = upload(taps.weights, x.options());
  const Tensor first = x.index_select(axis, sources[0]);
  Tensor y = first * along_axis(weights[0], axis, x.dim());
  Tensor is_flat = at::ones({}, x.options().dtype(at::kBool));
  for (int64_t tap = 1; tap < sources.size(0); ++tap) {
    const Tensor values = x.index_select(axis, sources[tap]);
    y = at::addcmul(y, values, along_axis(weights[tap], axis, x.dim()));
    is_flat = is_flat & (values == first);
  }
  // Rounded weights do not add up to 1, but between equal pixels lies that pixel. A gradient must reach all of them.
  return x.requires_grad() ? y : at::where(is_flat, first, y);
}

using Resample = decltype(TunedSteps::resample);

struct Resizer {
  Mode mode = Mode::kNearest;
  Coordinates coordinates = Coordinates::kAsymmetric;
  Rounding rounding = Rounding::kByDirection;
  Aspect aspect = Aspect::kStretch;
  double cubic_a = -0.75;
  bool exclude_outside = false;
  bool antialias = false;
  float extrapolation = 0;
  std::optional<Ints> axes;
  Resample tuned;  // Null under the plain plan.
  std::shared_ptr<const ShapeCache<Taps>> known_taps = std::make_shared<ShapeCache<Taps>>();

  Resizer(const Node& node, Resample faster) : tuned(faster) {
    const size_t name = node.choice("mode", {"nearest", "linear", "cubic", "bilinear"});
    mode = name == 3 ? Mode::kLinear : static_cast<Mode>(name);
    if (node.op_type == "Upsample" || node.opset < 11) return;
    coordinates = static_cast<Coordinates>(node.choice(
        "coordinate_transformation_mode", {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                           "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}));
    rounding = static_cast<Rounding>(
        node.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
    if (node.opset >= 18)
      aspect = static_cast<Aspect>(node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"}));
    cubic_a = node.attr<float>("cubic_coeff_a");
    exclude_outside = node.flag("exclude_outside");
    antialias = node.flag("antialias");
    extrapolation = node.attr<float>("extrapolation_value");
    axes = node.optional_attr<Ints>("axes");
  }

  std::vector<Axis> plan(at::IntArrayRef shape, const Doubles& roi, const Doubles& scales, const Ints& sizes) const {
    const Ints resized = axes ? normalize_axes(*axes, std::ssize(shape)) : axis_range(0, std::ssize(shape));
    const size_t count = resized.size();
    require(scales.empty() || sizes.empty(), "scales and sizes cannot both be given");
    require(scales.size() + sizes.size() == count, "scales or sizes must have {} elements", count);
    require(coordinates != Coordinates::kCrop || roi.size() == 2 * count, "roi must have {} elements", 2 * count);
    std::vector<Axis> result;
    for (size_t i = 0; i < count; ++i) {
      Axis axis{.index = resized[i], .input = shape[static_cast<size_t>(resized[i])]};
      if (coordinates == Coordinates::kCrop) std::tie(axis.roi_start, axis.roi_end) = std::pair(roi[i], roi[count + i]);
      if (sizes.empty()) {
        // The product is rounded to float, so that 10 * 0.7 is 7.
        const auto length =
            static_cast<float>(static_cast<double>(axis.input) * std::abs(axis.roi_end - axis.roi_start) * scales[i]);
        require(scales[i] > 0 && length < 0x1p40F, "scale {} is out of range", scales[i]);
        axis.given_scale = scales[i];
        axis.output = scales[i] == 1 && coordinates != Coordinates::kCrop ? axis.input : static_cast<int64_t>(length);
      } else {
        axis.output = sizes[i];
      }
      require(axis.output == 0 || (axis.output > 0 && axis.input > 0), "axis {} cannot be resized to {}", axis.index,
              axis.output);
      result.push_back(axis);
    }
    if (aspect != Aspect::kStretch && !sizes.empty()) keep_aspect(result);
    return result;
  }

  void keep_aspect(std::vector<Axis>& resized) const {
    const auto [least, most] = std::ranges::minmax(resized, {}, &Axis::scale);
    const double scale = (aspect == Aspect::kNotLarger ? least : most).scale();
    require(std::isfinite(scale), "an empty axis has no aspect ratio");
    for (Axis& axis : resized) {
      axis.given_scale = scale;
      axis.output = std::llround(scale * static_cast<double>(axis.input));
    }
  }

  // Where in the input each output element lies.
  Tensor positions(const Axis& axis) const {
    const Tensor at_output = at::arange(axis.output, at::kDouble);
    const auto in = static_cast<double>(axis.input);
    const auto out = static_cast<double>(axis.output);
    // Ties must come out exactly. A scale such as 1/3 is a rounded float, so its quotients are rounded too.
    const auto unscale = [&](const Tensor& x) {
      if (!axis.given_scale) return x * in / at::full_like(x, out);
      const Tensor quotient = x / at::full_like(x, *axis.given_scale);
      return mode == Mode::kNearest ? quotient.to(at::kFloat).to(at::kDouble) : quotient;
    };
    const Tensor corners = at_output * (in - 1) / at::full_like(at_output, std::max(out - 1, 1.0));
    switch (coordinates) {
      case Coordinates::kHalfPixel: return unscale(at_output + 0.5) - 0.5;
      case Coordinates::kHalfPixelSymmetric:
        return unscale(at_output + 0.5) - 0.5 + (in - (axis.given_scale ? out / axis.scale() : in)) / 2;
      case Coordinates::kPytorchHalfPixel: return out > 1 ? unscale(at_output + 0.5) - 0.5 : at_output;
      case Coordinates::kAlignCorners: return corners;
      case Coordinates::kAsymmetric: return unscale(at_output);
      case Coordinates::kTfHalfPixel: return unscale(at_output + 0.5);
      default:
        if (out > 1) return corners * (axis.roi_end - axis.roi_start) + axis.roi_start * (in - 1);
        return at_output + 0.5 * (axis.roi_start + axis.roi_end) * (in - 1);
    }
  }

  Taps nearest(const Axis& axis, const Tensor& at) const {
    Tensor source;
    switch (rounding) {
      case Rounding::kPreferFloor: source = (at - 0.5).ceil(); break;
      case Rounding::kPreferCeil: source = (at + 0.5).floor(); break;
      case Rounding::kFloor: source = at.floor(); break;
      case Rounding::kCeil: source = at.ceil(); break;
      case Rounding::kByDirection: source = axis.scale() < 1 ? at.ceil() : at.floor(); break;
    }
    return {source.clamp(0, axis.input - 1).to(at::kLong).unsqueeze(0)};
  }

  Taps filtered(const Axis& axis, const Tensor& at) const {
    const double stretch = antialias ? std::max(1.0, 1 / axis.scale()) : 1;
    require(stretch < INT32_MAX, "scale {} is out of range", axis.scale());
    const auto radius = static_cast<int64_t>(std::ceil((mode == Mode::kCubic ? 2 : 1) * stretch));
    const Tensor taps = at.floor() + at::arange(1 - radius, radius + 1, at::kDouble).unsqueeze(1);
    const Tensor distance = (taps - at) / stretch;
    Tensor weights = mode == Mode::kCubic ? cubic_weight(distance, cubic_a) : linear_weight(distance);
    if (exclude_outside) weights = weights * ((taps >= 0) & (taps < axis.input));
    if (exclude_outside || antialias) weights = (weights / weights.sum(0)).nan_to_num(0);
    // A tap of no weight reads the nearest element instead, so that it cannot bring in an infinity from afar.
    return {at::where(weights == 0, at.round(), taps).clamp(0, axis.input - 1).to(at::kLong), weights};
  }

  Taps taps_of(const Axis& axis) const {
    constexpr int64_t kLongestKept = 8192;
    const auto make = [&] {
      const Tensor at = positions(axis);
      return mode == Mode::kNearest || axis.output == 0 ? nearest(axis, at) : filtered(axis, at);
    };
    if (!tuned || std::max(axis.input, axis.output) > kLongestKept) return make();
    ShapeKey key;
    key.add(Ints{axis.input, axis.output});
    for (const double real : {axis.given_scale.value_or(-1), axis.roi_start, axis.roi_end})
      key.add(std::bit_cast<int64_t>(real));
    // A weight is as large as the number of its source.
    return *known_taps->get(key, make, [](const Taps& taps) { return 2 * taps.sources.nbytes(); });
  }

  Value operator()(const Value& x, const Doubles& roi, const Doubles& scales, const Ints& sizes) const {
    std::vector<Axis> resized = plan(x.shape(), roi, scales, sizes);
    Ints shape = x.shape().vec();
    for (const Axis& axis : resized) shape[static_cast<size_t>(axis.index)] = axis.output;
    element_count(shape);
    std::erase_if(resized, [&](const Axis& axis) {
      const bool shifts = coordinates == Coordinates::kTfHalfPixel || axis.roi_start != 0 || axis.roi_end != 1;
      return axis.input == axis.output && (axis.input == 0 || (axis.scale() == 1 && !shifts));
    });
    // Gathering along an inner axis is the slow step, so it goes first, while the tensor is small.
    std::ranges::sort(resized, std::greater{}, &Axis::index);
    Tensor outside;
    const auto resize = [&](Tensor y) {
      for (const Axis& axis : resized) {
        const Taps taps = taps_of(axis);
        const Tensor resampled = tuned ? tuned(y, axis.index, taps) : Tensor{};
        y = resampled.defined() ? resampled : resample(y, axis.index, taps);
        if (coordinates != Coordinates::kCrop) continue;
        const Tensor at = positions(axis);
        const Tensor beyond = along_axis(upload((at < 0) | (at > axis.input - 1), y.device()), axis.index, y.dim());
        outside = outside.defined() ? outside | beyond : beyond;
      }
      return y;
    };
    const Value y = mode == Mode::kNearest ? carried(Carry::kBits, x, resize) : blend_as_real(x.tensor(), resize);
    if (!outside.defined()) return y;
    const std::array values{y, cast(at::scalar_tensor(extrapolation, at::kFloat), x.element_type())};
    const Carrier carrier(Carry::kBits, values);
    return carrier.decode(at::where(outside, upload(carrier.encode(values[1]), outside.device()), carrier.encode(y)));
  }
};

Kernel resize_11(const Node& node, Resample tuned) {
  return [resizer = Resizer(node, tuned)](const Value& x, const std::optional<Doubles>& roi,
                                          const std::optional<Doubles>& scales, const std::optional<Ints>& sizes) {
    return resizer(x, roi.value_or(Doubles{}), scales.value_or(Doubles{}), sizes.value_or(Ints{}));
  };
}

Kernel scales_as_input(const Node& node, Resample tuned) {
  return [resizer = Resizer(node, tuned)](const Value& x, const Doubles& scales) { return resizer(x, {}, scales, {}); };
}

Kernel scales_as_attribute(const Node& node, Resample tuned) {
  const Floats scales = node.attributes.contains("scales")
                            ? node.attr<Floats>("scales")
                            : Floats{1, 1, node.attr<float>("height_scale"), node.attr<float>("width_scale")};
  return [resizer = Resizer(node, tuned), wide = Doubles(scales.begin(), scales.end())](const Value& x) {
    return resizer(x, {}, wide, {});
  };
}

}  // namespace

void add_resize_ops(Registry& ops, const TunedSteps& steps) {
  const auto by_plan = [&](Kernel (*definition)(const Node&, Resample)) {
    return [definition, tuned = steps.resample](const Node& node, const Target& target) {
      return definition(node, target.plan == PlanKind::kFast ? tuned : nullptr);
    };
  };
  ops.add("Resize", 10, by_plan(scales_as_input));
  ops.add("Resize", 11, by_plan(resize_11));
  ops.add("Upsample", 1, by_plan(scales_as_attribute));
  ops.add("Upsample", 9, by_plan(scales_as_input));
}

}  // namespace rushlight::ops
