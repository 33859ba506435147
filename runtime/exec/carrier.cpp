#include "rushlight/carrier.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "rushlight/plan.h"
#include "rushlight/schema.h"

namespace rushlight {
namespace {

bool includes(Carry modes, Carry mode) { return (static_cast<uint8_t>(modes) & static_cast<uint8_t>(mode)) != 0; }

// The one of `modes` that applies to a type.
Carry mode_for(Carry modes, ElementType type) {
  using enum ElementType;
  const auto first_of = [&](std::initializer_list<Carry> candidates) {
    const auto* found = std::ranges::find_if(candidates, [&](Carry mode) { return includes(modes, mode); });
    return found == candidates.end() ? Carry::kNothing : *found;
  };
  switch (type) {
    case kUndefined:
    case kFloat:
    case kDouble:
    case kBool:
    case kComplex64:
    case kComplex128: return Carry::kNothing;
    case kFloat16:
    case kBFloat16: return first_of({Carry::kHalfAsFloat});
    case kUInt8:
    case kInt8:
    case kInt16:
    case kInt32:
    case kInt64: return first_of({Carry::kIntegerAsDouble});
    case kUInt16:
    case kUInt32:
    case kUInt64: return first_of({Carry::kIntegerAsDouble, Carry::kOrder, Carry::kBits});
    default: return includes(modes, Carry::kBits | Carry::kOrder) ? Carry::kBits : Carry::kNothing;
  }
}

at::ScalarType signed_of_same_width(at::ScalarType dtype) {
  switch (c10::elementSize(dtype)) {
    case 1: return at::kChar;
    case 2: return at::kShort;
    case 4: return at::kInt;
    default: return at::kLong;
  }
}

Tensor flip_top_bit(const Tensor& bits) { return bits.bitwise_xor(INT64_MIN >> (64 - 8 * bits.element_size())); }

}  // namespace

Carrier::Carrier(Carry modes, std::span<const Value> values)
    : type_(values.empty() ? ElementType::kUndefined : values.front().element_type()), mode_(mode_for(modes, type_)) {
  if (type_ != ElementType::kString) return;
  sorted_strings_.emplace_back();  // Kernels fill with zero, which is then the empty string.
  for (const Value& value : values) std::ranges::copy(value.strings().items, std::back_inserter(sorted_strings_));
  std::ranges::sort(sorted_strings_);
  sorted_strings_.erase(std::ranges::unique(sorted_strings_).begin(), sorted_strings_.end());
}

bool Carrier::is_needed(Carry modes, const Value& value) {
  return mode_for(modes, value.element_type()) != Carry::kNothing;
}

Tensor Carrier::encode(const Value& value) const {
  require(value.element_type() == type_, "expected {}, not {}", name_of(type_), name_of(value.element_type()));
  if (value.is_strings()) {
    Ints ranks;
    for (const std::string& item : value.strings().items) {
      ranks.push_back(std::ranges::lower_bound(sorted_strings_, item) - sorted_strings_.begin());
    }
    return int_tensor(ranks).view(value.shape());
  }
  const Tensor& tensor = value.tensor();
  switch (mode_) {
    case Carry::kBits: return tensor.view(signed_of_same_width(tensor.scalar_type()));
    case Carry::kOrder: return flip_top_bit(tensor.view(signed_of_same_width(tensor.scalar_type())));
    case Carry::kHalfAsFloat: return tensor.to(at::kFloat);
    case Carry::kIntegerAsDouble: return tensor.to(at::kDouble);
    default: return tensor;
  }
}

Value Carrier::decode(const Tensor& tensor) const {
  if (type_ == ElementType::kString) {
    Strings strings{.shape = tensor.sizes().vec()};
    element_count({tensor.numel(), sizeof(std::string)});
    const Ints ranks = to_ints(tensor);
    int64_t bytes = 0;
    for (const int64_t rank : ranks) bytes += std::ssize(sorted_strings_.at(static_cast<size_t>(rank)));
    element_count({bytes});
    for (const int64_t rank : ranks) strings.items.push_back(sorted_strings_[static_cast<size_t>(rank)]);
    return strings;
  }
  switch (mode_) {
    case Carry::kNothing: return tensor;
    case Carry::kBits: return tensor.view(dtype_of(type_));
    case Carry::kOrder: return flip_top_bit(tensor).view(dtype_of(type_));
    default: return convert(tensor, dtype_of(type_));
  }
}

Kernel with_carrier(Kernel kernel, const Node& node, Carry modes, size_t anchor) {
  const Schema* schema = find_schema(node);
  const auto is_carried = [&](const Schema::Parameter* parameter) {
    return parameter && parameter->type_variable == schema->input(anchor)->type_variable;
  };
  // Without a schema, the first output and the inputs of the anchor's type are carried.
  Positions inputs;
  Positions outputs;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!schema || is_carried(schema->input(i))) inputs.add(i);
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (schema ? is_carried(schema->output(i)) : i == 0) outputs.add(i);
  }
  const Positions host_inputs = kernel.host_inputs();
  return Kernel([=, kernel = std::move(kernel)](Call& call) {
           if (!Carrier::is_needed(modes, call.input(anchor))) [[likely]] {
             kernel(call);
             return;
           }
           const auto carries = [&](size_t i) {
             return inputs.has(i) && call.input(i).element_type() == call.input(anchor).element_type();
           };
           std::vector<Value> carried;
           for (size_t i = 0; i < call.input_count(); ++i) {
             if (carries(i)) carried.push_back(call.input(i));
           }
           const Carrier carrier(modes, carried);
           std::vector<Value> arguments;
           for (size_t i = 0; i < call.input_count(); ++i) {
             arguments.push_back(carries(i) ? carrier.encode(call.input(i)) : call.input(i));
           }
           std::vector<Value> results = run_kernel(kernel, std::move(arguments), call.output_count(), call.context());
           for (size_t i = 0; i < results.size(); ++i) {
             call.set(i, outputs.has(i) && results[i].is_tensor() ? carrier.decode(results[i].tensor()) : results[i]);
           }
         })
      .reading_on_host(host_inputs);
}

}  // namespace rushlight
