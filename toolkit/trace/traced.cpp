// The usual spelling of tensor code, in ONNX's operators.
#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "rushlight/schema.h"
#include "support/text.h"
#include "toolkit/trace/recording.h"

namespace rushlight::trace {
namespace {

// `axes` is an attribute in older opsets and an input in newer ones.
Traced with_axes(const std::string& op, const Traced& x, const Ints& axes, Settings settings = {}) {
  if (axes.empty()) return apply(op, {x}, settings);
  if (!find_schema("", op, x.tracer().opset())->attribute_kinds.contains("axes")) return apply(op, {x, axes}, settings);
  settings.emplace("axes", axes);
  return apply(op, {x}, settings);
}

Traced logical_or_bitwise(const std::string& op, const Argument& a, const Argument& b) {
  return apply(traced_among({a, b}).type().element == ElementType::kBool ? op : "Bitwise" + op, {a, b});
}

Traced sliced(const Traced& x, const Slice& slice, int64_t axis) {
  require(slice.step != 0, "a slice cannot have a step of 0");
  if (!slice.start && !slice.stop && slice.step == 1) return x;
  Tracer tracer = x.tracer();
  const bool is_forward = slice.step > 0;
  return apply("Slice",
               {x, tracer.sizes({slice.start.value_or(is_forward ? 0 : -1)}),
                tracer.sizes({slice.stop.value_or(is_forward ? INT64_MAX : INT64_MIN)}), Ints{axis}, Ints{slice.step}});
}

Traced filled(Tracer& tracer, const Arguments& sizes, ElementType type, int64_t fill) {
  return tracer.op("ConstantOfShape", {tracer.sizes(sizes)}, {{"value", convert(int_tensor({fill}), dtype_of(type))}});
}

}  // namespace

Argument::Argument(const Traced& traced) : entry_(traced.entry_) {}
Argument::Argument(const Floats& list) : constant_(at::tensor(list, at::kFloat)) {}
Argument::Argument(bool truth) : constant_(at::scalar_tensor(truth, at::kBool)) {}
Argument::Argument(double number) : constant_(at::scalar_tensor(number, at::kDouble)), is_number_(true) {}
std::optional<Traced> Argument::traced() const { return entry_ ? std::optional(Traced(entry_)) : std::nullopt; }

const std::string& Traced::name() const { return entry_->name; }
const Type& Traced::type() const { return entry_->type; }
bool Traced::has_value() const { return entry_->value.has_value(); }
Tracer Traced::tracer() const { return Tracer(entry_->recording); }

const Value& Traced::value() const {
  require(has_value(),
          "'{}' has no value: it follows from an input that has only a type, or lies in a body that did not run",
          name());
  return *entry_->value;
}

int64_t Traced::rank() const {
  require(type().shape.has_value(), "the rank of '{}' is not known; with_type() can state it", name());
  return std::ssize(*type().shape);
}

Traced Traced::with_type(Type type) const {
  if (has_value()) check_type(value(), type);
  auto entry = std::make_shared<Entry>(*entry_);
  entry->type = std::move(type);
  return Traced(std::move(entry));
}

Traced Traced::shape() const { return apply("Shape", {*this}); }
Traced Traced::size(int64_t axis) const { return shape()[axis]; }
Traced Traced::to(ElementType element) const {
  return type().element == element ? *this : apply("Cast", {*this}, {{"to", element}});
}

Traced Traced::index(const std::vector<Index>& indices) const {
  const auto takes_an_axis = [](const Index& item) {
    return std::holds_alternative<Slice>(item) || std::holds_alternative<Argument>(item);
  };
  Traced result = *this;
  int64_t axis = 0;
  for (auto item = indices.begin(); item != indices.end(); ++item) {
    if (const auto* slice = std::get_if<Slice>(&*item)) {
      result = sliced(result, *slice, axis++);
    } else if (const auto* positions = std::get_if<Argument>(&*item)) {
      const Traced picked = entry_->recording->required(*positions);
      const bool is_mask = picked.type().element == ElementType::kBool;
      result = apply(is_mask ? "Compress" : "Gather", {result, picked}, {{"axis", axis}});
      axis += item + 1 == indices.end() ? 0 : picked.rank();
    } else if (std::holds_alternative<NewAxis>(*item)) {
      result = result.unsqueeze(axis++);
    } else {
      axis = result.rank() - std::count_if(item, indices.end(), takes_an_axis);
    }
  }
  return result;
}

Traced Traced::reshape(const Arguments& sizes) const {
  // A size of 0 means 0, as in NumPy and PyTorch.
  return apply("Reshape", {*this, tracer().sizes(sizes)},
               tracer().opset() >= 14 ? Settings{{"allowzero", 1}} : Settings{});
}

Traced Traced::expand(const Arguments& sizes) const { return apply("Expand", {*this, tracer().sizes(sizes).abs()}); }

Traced Traced::repeat(const Arguments& counts) const {
  Traced x = *this;
  while (x.rank() < std::ssize(counts)) x = x.unsqueeze(0);
  return apply("Tile", {x, tracer().sizes(counts)});
}

Traced Traced::transpose(int64_t first, int64_t second) const {
  Ints axes(static_cast<size_t>(rank()));
  std::iota(axes.begin(), axes.end(), 0);
  const auto at = [&](int64_t axis) -> int64_t& {
    require(axis >= -rank() && axis < rank(), "axis {} is out of range for rank {}", axis, rank());
    return axes[static_cast<size_t>(axis < 0 ? axis + rank() : axis)];
  };
  std::swap(at(first), at(second));
  return permute(axes);
}

Traced Traced::permute(const Ints& axes) const {
  Ints order = axes;
  for (int64_t& axis : order) axis += axis < 0 ? std::ssize(axes) : 0;
  return apply("Transpose", {*this}, {{"perm", order}});
}

Traced Traced::squeeze(std::optional<int64_t> axis) const {
  return with_axes("Squeeze", *this, axis ? Ints{*axis} : Ints{});
}
Traced Traced::unsqueeze(int64_t axis) const { return with_axes("Unsqueeze", *this, {axis}); }
Traced Traced::abs() const { return apply("Abs", {*this}); }
Traced Traced::matmul(const Argument& other) const { return apply("MatMul", {*this, other}); }
Traced Traced::pow(const Argument& exponent) const { return apply("Pow", {*this, exponent}); }

Traced Traced::softmax(int64_t axis) const {
  // Before opset 13 it spans all axes from `axis` on.
  if (tracer().opset() < 13 && axis != -1) return transpose(axis, -1).softmax().transpose(axis, -1);
  return apply("Softmax", {*this}, {{"axis", axis}});
}

Traced Traced::argmax(int64_t axis, bool keep) const {
  return apply("ArgMax", {*this}, {{"axis", axis}, {"keepdims", keep}});
}

Traced Traced::cumsum(int64_t axis) const {
  return apply("CumSum", {type().element == ElementType::kBool ? to(ElementType::kInt64) : *this, axis});
}

Traced Traced::masked_fill(const Argument& mask, const Argument& fill) const { return where(mask, fill, *this); }

Traced Traced::sum(const Ints& axes, bool keep) const {
  return with_axes("ReduceSum", type().element == ElementType::kBool ? to(ElementType::kInt64) : *this, axes,
                   {{"keepdims", keep}});
}

Traced Traced::mean(const Ints& axes, bool keep) const {
  return with_axes("ReduceMean", *this, axes, {{"keepdims", keep}});
}
Traced Traced::any(const Ints& axes, bool keep) const { return to(ElementType::kBool).sum(axes, keep) > 0; }
Traced Traced::all(const Ints& axes, bool keep) const { return !(!to(ElementType::kBool)).any(axes, keep); }

Traced Tracer::sizes(const Arguments& parts) {
  Arguments vectors;
  Ints numbers;
  for (const Argument& part : parts) {
    const std::optional<Traced> traced = part.traced();
    if (!traced) {
      require(is_integer(part.constant_.tensor().scalar_type()), "a size must be an integer");
      std::ranges::copy(to_ints(part.constant_.tensor()), std::back_inserter(numbers));
      continue;
    }
    if (!numbers.empty()) vectors.emplace_back(std::exchange(numbers, {}));
    const Traced wide = traced->to(ElementType::kInt64);
    vectors.emplace_back(wide.rank() == 0 ? wide.unsqueeze(0) : wide);
  }
  if (!numbers.empty() || vectors.empty()) vectors.emplace_back(numbers);
  return vectors.size() == 1 ? recording_->required(vectors[0]) : cat(vectors);
}

Traced Tracer::zeros(const Arguments& sizes, ElementType type) { return filled(*this, sizes, type, 0); }
Traced Tracer::ones(const Arguments& sizes, ElementType type) { return filled(*this, sizes, type, 1); }

Traced traced_among(const Arguments& arguments) {
  for (const Argument& argument : arguments) {
    if (const std::optional<Traced> traced = argument.traced()) return *traced;
  }
  fail("one of the arguments must be traced");
}

Traced apply(const std::string& op, const Arguments& arguments, const Settings& settings) {
  return traced_among(arguments).tracer().op(op, arguments, settings);
}

Traced cat(const Arguments& parts, int64_t axis) { return apply("Concat", parts, {{"axis", axis}}); }
Traced where(const Argument& condition, const Argument& if_true, const Argument& if_false) {
  return apply("Where", {condition, if_true, if_false});
}

Traced operator+(const Argument& a, const Argument& b) {
  return apply(traced_among({a, b}).type().element == ElementType::kString ? "StringConcat" : "Add", {a, b});
}
Traced operator-(const Argument& a, const Argument& b) { return apply("Sub", {a, b}); }
Traced operator*(const Argument& a, const Argument& b) { return apply("Mul", {a, b}); }
Traced operator/(const Argument& a, const Argument& b) { return apply("Div", {a, b}); }

// With the sign of the divisor. ONNX's Mod offers that only for integers.
Traced operator%(const Argument& a, const Argument& b) {
  if (is_integer(dtype_of(traced_among({a, b}).type().element))) return apply("Mod", {a, b});
  const Traced rest = apply("Mod", {a, b}, {{"fmod", 1}});
  return where(apply("Sign", {rest}) * b < 0, rest + b, rest);
}

Traced operator==(const Argument& a, const Argument& b) { return apply("Equal", {a, b}); }
Traced operator!=(const Argument& a, const Argument& b) { return !(a == b); }
Traced operator<(const Argument& a, const Argument& b) { return apply("Less", {a, b}); }
Traced operator>(const Argument& a, const Argument& b) { return apply("Greater", {a, b}); }
Traced operator>=(const Argument& a, const Argument& b) { return b <= a; }

Traced operator<=(const Argument& a, const Argument& b) {
  return traced_among({a, b}).tracer().opset() >= 12 ? apply("LessOrEqual", {a, b}) : (a < b) | (a == b);
}

Traced operator&(const Argument& a, const Argument& b) { return logical_or_bitwise("And", a, b); }
Traced operator|(const Argument& a, const Argument& b) { return logical_or_bitwise("Or", a, b); }
Traced operator^(const Argument& a, const Argument& b) { return logical_or_bitwise("Xor", a, b); }
Traced operator~(const Traced& x) { return apply(x.type().element == ElementType::kBool ? "Not" : "BitwiseNot", {x}); }
Traced operator-(const Traced& x) { return apply("Neg", {x}); }

}  // namespace rushlight::trace
