// Operators that make a tensor from its description.
#include <cmath>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"
#include "rushlight/rewrite.h"

namespace rushlight::ops {
namespace {

Value constant_value(const Node& node) {
  if (const auto* dense = node.find_attr<Constant>("value")) return dense->value;
  if (const auto* sparse = node.find_attr<SparseConstant>("sparse_value")) return sparse->dense();
  if (const auto* real = node.find_attr<float>("value_float")) return at::scalar_tensor(*real, at::kFloat);
  if (const auto* reals = node.find_attr<Floats>("value_floats")) return at::tensor(*reals, at::kFloat);
  if (const auto* integer = node.find_attr<int64_t>("value_int")) return int_scalar(*integer);
  if (const auto* integers = node.find_attr<Ints>("value_ints")) return int_tensor(*integers);
  if (const auto* string = node.find_attr<std::string>("value_string")) return Strings{{}, {*string}};
  if (const auto* strings = node.find_attr<Names>("value_strings")) return string_list(*strings);
  fail("it has no attribute with a value");
}

at::Device place_for(at::IntArrayRef shape, ElementType type, at::Device device) {
  return element_count(shape) > kLargestHostTensor && device_holds(type) ? device : at::kCPU;
}

Kernel constant(const Node& node, const Target& target) {
  const Value given = constant_value(node);
  return [value = move_to(place_for(given.shape(), given.element_type(), target.device), given)] { return value; };
}

Kernel constant_of_shape(const Node& node) {
  const Value fill = node.attr<Constant>("value", {.value = at::zeros({1}, at::kFloat)}).value;
  require(element_count(fill.shape()) == 1, "attribute 'value' must have one element");
  return [fill](const Ints& shape, Context& context) {
    const at::Device place = place_for(shape, fill.element_type(), context.device);
    return carried(Carry::kBits, fill,
                   [&](const Tensor& x) { return upload(x, place).reshape({}).expand(shape).contiguous(); });
  };
}

Kernel eye_like(const Node& node) {
  return [dtype = dtype_attr(node, "dtype"), k = node.attr<int64_t>("k")](const Tensor& x) {
    require(x.dim() == 2, "the input must have rank 2");
    const Tensor eye = at::zeros(x.sizes(), x.options().dtype(at::kBool));
    eye.diagonal(std::clamp(k, -x.size(0), x.size(1))).fill_(true);
    return convert(eye, dtype.value_or(x.scalar_type()));
  };
}

// In unsigned arithmetic, which is exact for any two int64.
int64_t integer_range_length(int64_t start, int64_t limit, int64_t delta) {
  if (delta > 0 ? limit <= start : limit >= start) return 0;
  const auto [low, high] = std::minmax(start, limit);
  const uint64_t step = delta > 0 ? static_cast<uint64_t>(delta) : 0 - static_cast<uint64_t>(delta);
  return static_cast<int64_t>((static_cast<uint64_t>(high) - static_cast<uint64_t>(low) - 1) / step + 1);
}

Tensor range(const Tensor& start, const Tensor& limit, const Tensor& delta, Context& context) {
  require(to_double(delta) != 0, "delta is zero");
  if (is_integer(start.scalar_type())) {
    const int64_t first = to_int(start);
    const int64_t step = to_int(delta);
    const int64_t length = element_count({integer_range_length(first, to_int(limit), step)});
    return convert(at::arange(length, context.options(at::kLong)).mul_(step).add_(first), start.scalar_type());
  }
  const double length = std::ceil(to_double(limit - start) / to_double(delta));
  require(length < 0x1p62, "the range has no finite length");
  const Tensor steps = at::arange(static_cast<int64_t>(std::max(length, 0.0)), context.options(at::kDouble));
  return (steps * to_double(delta) + to_double(start)).to(start.scalar_type());
}

Kernel one_hot(const Node& node) {
  return [axis = node.attr<int64_t>("axis"), wraps = node.opset >= 11](const Tensor& indices, int64_t depth,
                                                                       const Tensor& values) {
    require(depth >= 0 && values.numel() == 2, "depth must not be negative, and values must have two elements");
    const int64_t position = normalize_axis(axis, indices.dim() + 1);
    Tensor hot = convert(indices, at::kLong).unsqueeze(position);
    if (wraps) hot = at::where(hot < 0, hot + depth, hot);
    const Tensor pair = values.reshape({2});
    return at::where(hot == along_axis(at::arange(depth, hot.options()), position, hot.dim()), pair[1], pair[0]);
  };
}

}  // namespace

void add_generator_ops(Registry& ops) {
  ops.add("Constant", 1, constant).runs_on(Placement::kAnywhere);
  ops.add("ConstantOfShape", 9, constant_of_shape).runs_on(Placement::kAnywhere).output_type =
      [](const Node& node, size_t, const GraphView&) {
        const auto* fill = node.find_attr<Constant>("value");
        return fill ? fill->value.element_type() : ElementType::kFloat;
      };
  ops.add("EyeLike", 9, eye_like).depends_on(Dependence::kInputShapes);
  ops.add("OneHot", 9, one_hot).carry(Carry::kBits, 2);
  ops.add("Range", 11, Kernel(range).reading_on_host({0, 1, 2})).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
