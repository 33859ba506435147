#include "fast/program/program.h"

#include <algorithm>
#include <cstring>

namespace rushlight::fast {

namespace {

// A machine borrows it, since a signal's handler may start another on the same thread.
thread_local Tensor spare_memory;

}  // namespace

Machine::~Machine() { spare_memory = std::move(memory); }

Machine::Machine(const Program& program) : memory(std::move(spare_memory)) {
  if (!memory.defined() || memory.numel() < std::ssize(program.image)) memory = allocate({std::ssize(program.image)});
  array = static_cast<float*>(memory.data_ptr());
  std::ranges::copy(program.image, array);
}

int64_t Machine::integer(int64_t offset) const {
  int64_t value = 0;
  std::memcpy(&value, array + offset, sizeof value);
  return value;
}

void Machine::set_integer(int64_t offset, int64_t value) const { std::memcpy(array + offset, &value, sizeof value); }

void Machine::load(const Register& input, const Tensor& tensor) {
  if (input.input >= 0) {
    large_inputs.resize(std::max(large_inputs.size(), static_cast<size_t>(input.input) + 1));
    large_inputs[static_cast<size_t>(input.input)] = dense(tensor);
  } else if (input.offset >= 0) {
    const auto copy = [&](const Tensor& x) { std::memcpy(array + input.offset, x.const_data_ptr(), x.nbytes()); };
    if (input.type == ElementType::kBool) return copy(tensor.to(at::kFloat).contiguous());
    copy(*tensor.expect_contiguous());  // It borrows, since counting a reference is a sizeable part of a tiny run.
  }
}

Tensor Machine::read(const Register& value) const { return from_places(array + value.offset, value.type, value.shape); }

Tensor from_places(const float* places, ElementType type, at::IntArrayRef shape) {
  Tensor tensor = allocate(shape, type == ElementType::kInt64 ? at::kLong : at::kFloat);
  std::memcpy(tensor.data_ptr(), places, tensor.nbytes());
  if (type == ElementType::kBool) return tensor.to(at::kBool);
  return tensor;
}

Argument Argument::like(const Value& value, bool varies, std::optional<size_t> next) {
  if (!value.is_tensor()) return {};
  return {value.element_type(), value.shape().vec(), varies, next};
}

}  // namespace rushlight::fast
