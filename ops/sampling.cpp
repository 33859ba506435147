// Operators that read an image at fractional positions.
#include "ops/conv.h"
#include "ops/families.h"
#include "ops/interpolation.h"
#include "ops/linear_algebra.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

// In the order of ATen's grid sampler.
enum class Mode : uint8_t { kLinear, kNearest, kCubic };
enum class Padding : uint8_t { kZeros, kBorder, kReflection };

struct Sampler {
  Mode mode = Mode::kLinear;
  Padding padding = Padding::kZeros;
  bool align_corners = false;

  // Brings a position outside the axis back in.
  Tensor fold(const Tensor& at, int64_t size) const {
    const auto last = static_cast<double>(size - 1);
    if (padding != Padding::kReflection || size == 1) return at.clamp(0, last);
    const double margin = align_corners ? 0 : 0.5;
    const double span = last + 2 * margin;
    return (span - ((at + margin).remainder(2 * span) - span).abs() - margin).clamp(0, last);
  }

  // x is [N, C, ...] and each of `positions` is [N, P], in pixels. Returns [N, C, P].
  Tensor operator()(const Tensor& x, const Tensors& positions) const {
    const Tensor origin = at::zeros_like(positions[0], at::kLong);
    return gather(x.flatten(2), x.sizes().slice(2), positions, origin, at::ones_like(positions[0]),
                  at::ones_like(origin, at::kBool));
  }

  // Sums over the taps of the first axis that remains.
  Tensor gather(const Tensor& flat, at::IntArrayRef sizes, at::TensorList positions, const Tensor& offset,
                const Tensor& weight, const Tensor& inside) const {
    if (sizes.empty()) {
      const Tensor values =
          flat.gather(2, offset.unsqueeze(1).expand({-1, flat.size(1), -1})).masked_fill(~inside.unsqueeze(1), 0);
      return mode == Mode::kNearest ? values : values * weight.unsqueeze(1).to(flat.scalar_type());
    }
    const Tensor at = padding == Padding::kZeros || mode == Mode::kCubic ? positions[0] : fold(positions[0], sizes[0]);
    const int radius = mode == Mode::kCubic ? 2 : 1;
    Tensor sum;
    for (int step = 1 - radius; step <= (mode == Mode::kNearest ? 0 : radius); ++step) {
      const Tensor tap = mode == Mode::kNearest ? at.round() : at.floor() + step;
      const Tensor share = mode == Mode::kCubic ? cubic_weight(tap - at, -0.75) : linear_weight(tap - at);
      const Tensor part = gather(flat, sizes.slice(1), positions.slice(1),
                                 offset * sizes[0] + fold(tap, sizes[0]).nan_to_num(0).to(at::kLong), weight * share,
                                 padding == Padding::kZeros ? inside & (tap >= 0) & (tap < sizes[0]) : inside);
      sum = sum.defined() ? sum + part : part;
    }
    return sum;
  }
};

Kernel grid_sample(const Node& node) {
  const Sampler sampler{
      static_cast<Mode>(node.choice("mode", {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic"}) % 3),
      static_cast<Padding>(node.choice("padding_mode", {"zeros", "border", "reflection"})), node.flag("align_corners")};
  return [sampler](const Value& input, const Tensor& grid) {
    const auto sample = [&](const Tensor& x) {
      const int64_t axes = x.dim() - 2;
      require(axes > 0 && grid.dim() == x.dim() && grid.size(0) == x.size(0) && grid.size(-1) == axes,
              "the grid does not fit the input");
      const Ints shape = image_shape(x.size(0), x.size(1), grid.sizes().slice(1, static_cast<size_t>(axes)));
      if (x.numel() == 0 || grid.numel() == 0) return at::zeros(shape, x.options());
      if (axes == 2 && x.scalar_type() == at::kFloat && grid.scalar_type() == at::kFloat) {
        return at::grid_sampler(x, grid, static_cast<int64_t>(sampler.mode), static_cast<int64_t>(sampler.padding),
                                sampler.align_corners);
      }
      Tensors positions;  // The grid lists the last axis first.
      for (int64_t i = 0; i < axes; ++i) {
        const Tensor unit = (flatten_at(grid.select(-1, axes - 1 - i), 1).to(at::kDouble) + 1) / 2;
        positions.push_back(sampler.align_corners ? unit * (x.size(i + 2) - 1) : unit * x.size(i + 2) - 0.5);
      }
      return sampler(x, positions).reshape(shape);
    };
    return sampler.mode == Mode::kNearest ? carried(Carry::kBits, input, sample)
                                          : blend_as_real(input.tensor(), sample);
  };
}

Kernel affine_grid(const Node& node) {
  return [align_corners = node.flag("align_corners")](const Tensor& theta, const Ints& size) {
    const int64_t axes = std::ssize(size) - 2;
    require((axes == 2 || axes == 3) && theta.dim() == 3 && theta.size(1) == axes && theta.size(2) == axes + 1,
            "theta must be [N, 2, 3] for a size of 4 elements, or [N, 3, 4] for one of 5");
    Tensors lines;
    for (const int64_t length : std::span(size).subspan(2)) {
      const Tensor steps = at::arange(length, theta.options().dtype(at::kDouble)) * 2;
      lines.push_back((align_corners ? steps / std::max<int64_t>(length - 1, 1) : (steps + 1) / length) - 1);
    }
    Tensors points = at::meshgrid(lines, "ij");
    std::ranges::reverse(points);
    points.push_back(at::ones_like(points[0]));
    return at::einsum("...j,nij->n...i", {at::stack(points, -1), theta.to(at::kDouble)}).to(theta.scalar_type());
  };
}

Kernel deform_conv(const Node& node) {
  return [convolution = Convolution(node), offset_groups = node.attr<int64_t>("offset_group")](
             const Tensor& x, const Tensor& w, const Tensor& offsets, const OptionalTensor& bias,
             const OptionalTensor& mask) {
    const Geometry g = convolution.geometry(x.sizes(), w.sizes());
    require(offset_groups > 0 && x.size(1) % offset_groups == 0, "offset_group must divide the channels");
    const int64_t batch = x.size(0);
    const int64_t taps = element_count(g.kernel);
    const int64_t pixels = element_count(g.output);
    const auto axes = static_cast<int64_t>(g.axes());
    const Ints expected = image_shape(batch, offset_groups * taps * axes, g.output);
    if (offsets.sizes() != expected) fail("offset must have the shape {}", describe(expected));
    const Tensor shifts = offsets.reshape({batch * offset_groups, taps, axes, pixels});
    Ints grid = g.kernel;
    grid.insert(grid.end(), g.output.begin(), g.output.end());
    Tensors positions;
    for (size_t i = 0; i < g.axes(); ++i) {
      Ints shape(grid.size(), 1);
      shape[i] = g.kernel[i];
      shape[g.axes() + i] = g.output[i];
      const Tensor regular = upload(g.taps(i).t().reshape(shape).expand(grid).reshape({taps, pixels}), x.options());
      positions.push_back((regular + shifts.select(2, static_cast<int64_t>(i))).flatten(1));
    }
    Tensor columns =
        Sampler{}(x.reshape(image_shape(batch * offset_groups, x.size(1) / offset_groups, g.input)), positions);
    if (mask) columns = columns * mask->reshape({batch * offset_groups, 1, taps * pixels});
    const int64_t groups = convolution.groups;
    const Tensor y = ops::matmul(w.reshape({groups, w.size(0) / groups, w.size(1) * taps}),
                                 columns.reshape({batch, groups, w.size(1) * taps, pixels}))
                         .reshape(image_shape(batch, w.size(0), g.output));
    return bias ? y + along_axis(*bias, 1, y.dim()) : y;
  };
}

}  // namespace

void add_sampling_ops(Registry& ops) {
  ops.add("AffineGrid", 20, affine_grid);
  ops.add("DeformConv", 19, deform_conv).carry(Carry::kHalfAsFloat);
  ops.add("GridSample", 16, grid_sample);
}

}  // namespace rushlight::ops
