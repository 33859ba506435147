#include "rushlight/value.h"

#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>

#include "rushlight/memory.h"
#include "support/text.h"

namespace rushlight {
namespace {

template <class T>
std::vector<T> elements(const Tensor& tensor) {
  constexpr at::ScalarType kDtype = c10::CppTypeToScalarType<T>::value;
  const Tensor host = (tensor.is_cpu() ? convert(tensor, kDtype) : convert(tensor, kDtype).cpu()).contiguous();
  const T* first = host.const_data_ptr<T>();
  return {first, first + host.numel()};
}

template <class T>
T only_element(const Tensor& tensor) {
  if (tensor.numel() != 1) fail("expected a single number, not {}", describe(tensor));
  return elements<T>(tensor).front();
}

}  // namespace

Value::Value(Tensor tensor) {
  if (tensor.defined()) content_ = std::move(tensor);
}

Value::Value(Strings strings) {
  if (element_count(strings.shape) != std::ssize(strings.items)) {
    fail("{} strings do not fill the shape {}", strings.items.size(), describe(strings.shape));
  }
  content_ = std::make_shared<Strings>(std::move(strings));
}

Value::Value(Sequence sequence) : content_(std::make_shared<Sequence>(std::move(sequence))) {}

Value::Value(Map map) {
  require(map.keys.shape().size() == 1 && map.keys.shape() == map.values.shape(), "a map needs one value for each key");
  content_ = std::make_shared<Map>(std::move(map));
}

const Strings& Value::strings() const {
  if (!is_strings()) fail_expecting("a string tensor");
  return *std::get<Shared<Strings>>(content_);
}

const Sequence& Value::sequence() const {
  if (!is_sequence()) fail_expecting("a sequence");
  return *std::get<Shared<Sequence>>(content_);
}

const Map& Value::map() const {
  if (!is_map()) fail_expecting("a map");
  return *std::get<Shared<Map>>(content_);
}

Sequence& Value::sequence_to_edit() {
  const Sequence& current = sequence();
  auto& held = std::get<Shared<Sequence>>(content_);
  if (held.use_count() > 1) held = std::make_shared<Sequence>(current);
  return *held;
}

at::IntArrayRef Value::shape() const {
  if (is_strings()) return strings().shape;
  if (!is_tensor()) fail_expecting("a tensor");
  return tensor().sizes();
}

ElementType Value::element_type() const {
  if (is_tensor()) return element_type_of(tensor().scalar_type());
  return is_strings() ? ElementType::kString : ElementType::kUndefined;
}

void Value::fail_expecting(std::string_view kind) const { fail("expected {}, not {}", kind, describe(*this)); }

int64_t element_count(at::IntArrayRef shape) {
  // An axis of size 0 excuses no other: loops over those would still take their time.
  int64_t count = 1;
  bool is_empty = false;
  for (const int64_t size : shape) {
    is_empty |= size == 0;
    if (size < 0) fail("the shape {} has a negative dimension", describe(shape));
    if (c10::mul_overflows(count, std::max<int64_t>(size, 1), &count))
      fail("the shape {} has too many elements", describe(shape));
  }
  if (std::cmp_greater(count, allocation_limit())) [[unlikely]] {
    fail("the shape {} has too many elements for the limit of {} bytes a tensor", describe(shape), allocation_limit());
  }
  return is_empty ? 0 : count;
}

Ints to_ints(const Tensor& tensor) { return elements<int64_t>(tensor); }
std::vector<double> to_doubles(const Tensor& tensor) { return elements<double>(tensor); }
int64_t to_int(const Tensor& tensor) { return only_element<int64_t>(tensor); }
double to_double(const Tensor& tensor) { return only_element<double>(tensor); }

Value with_proper_bools(const Value& value) {
  if (value.is_sequence()) {
    Sequence proper;
    for (const Value& item : value.sequence().items) proper.items.push_back(with_proper_bools(item));
    return proper;
  }
  if (!value.is_tensor() || value.tensor().scalar_type() != at::kBool) return value;
  if (const Tensor& bools = value.tensor(); bools.is_cpu() && bools.is_contiguous()) {
    const auto* bytes = static_cast<const uint8_t*>(bools.const_data_ptr());
    const int64_t count = bools.numel();
    uint8_t all_bits = 0;
#pragma omp simd reduction(| : all_bits)
    for (int64_t i = 0; i < count; ++i) all_bits |= bytes[i];
    if (all_bits <= 1) return value;
  }
  return value.tensor().view(at::kByte) != 0;
}

Tensor int_tensor(at::IntArrayRef values) {
  Tensor result = allocate({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, result.data_ptr<int64_t>());
  return result;
}

Tensor int_scalar(int64_t value) {
  Tensor result = allocate({}, at::kLong);
  *result.data_ptr<int64_t>() = value;
  return result;
}

}  // namespace rushlight
