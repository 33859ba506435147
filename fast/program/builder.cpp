#include "fast/program/builder.h"

#include <algorithm>
#include <cstring>

namespace rushlight::fast {
namespace {

constexpr int64_t kMostPlaces = int64_t{1} << 18;

int64_t in_whole_vectors(int64_t count) { return ceil_div(count, simd::kMaxLanes) * simd::kMaxLanes; }
int32_t narrow(int64_t place) { return static_cast<int32_t>(place); }

// Elements that are next to each other at both ends of a copy.
struct Run {
  int64_t to;
  int64_t from;
  int64_t count;
};

}  // namespace

Register Builder::constant(const Value& value) {
  require(value.is_tensor(), "programs hold only numeric tensors");
  return {.type = value.element_type(), .shape = value.shape().vec(), .known = value};
}

Register Builder::make(ElementType type, Ints shape, const Operands& sources) {
  Register result{.type = type, .shape = std::move(shape), .offset = std::ssize(program.image)};
  const bool fits =
      type == ElementType::kInt64 ? result.count() == 1 : type == ElementType::kFloat || type == ElementType::kBool;
  require(fits && result.count() > 0 && result.count() <= kMostRegisterElements && result.offset < kMostPlaces,
          "programs cannot hold this value");
  // What a branch computes must not be moved out of it.
  result.varies = branch_ != nullptr || std::ranges::any_of(sources, &Register::varies);
  program.image.resize(static_cast<size_t>(result.offset + in_whole_vectors(result.places())));
  return result;
}

Register Builder::placed(const Register& value) {
  if (value.offset >= 0) return value;
  require(value.known.is_tensor(), "programs cannot hold this value");
  Register result = make(value.type, value.shape);
  const Tensor elements =
      (value.type == ElementType::kBool ? value.known.tensor().to(at::kFloat) : value.known.tensor()).contiguous();
  std::memcpy(program.image.data() + result.offset, elements.const_data_ptr(), elements.nbytes());
  result.varies = false;
  return result;
}

Tensor Builder::places_of(const Register& value) {
  const int64_t offset = placed(value).offset;
  return at::arange(offset, offset + value.count()).view(value.shape);
}

Register Builder::gathered(const Tensor& places, const Operands& sources) {
  const ElementType type = sources[0].type;
  require(places.numel() <= kMostRegisterElements, "programs cannot hold this value");
  std::vector<Run> runs;
  int64_t to = 0;
  for (const int64_t from : to_ints(places)) {
    if (runs.empty() || runs.back().from + runs.back().count != from) runs.push_back({to, from, 0});
    ++runs.back().count;
    ++to;
  }
  if (runs.size() == 1)
    return {type,         places.sizes().vec(),
            runs[0].from, {},
            -1,           branch_ != nullptr || std::ranges::any_of(sources, &Register::varies)};
  const Register result = make(type, places.sizes().vec(), sources);
  if (runs.size() * 4 > static_cast<size_t>(to)) {
    emit(result, [sources = to_ints(places), out = result.offset](const Machine& machine) {
      std::ranges::transform(sources, machine.array + out, [&](int64_t from) { return machine.array[from]; });
    });
  } else {
    emit(result, [runs, out = result.offset](const Machine& machine) {
      for (const Run& run : runs) std::copy_n(machine.array + run.from, run.count, machine.array + out + run.to);
    });
  }
  return result;
}

Register Builder::broadcast(const Register& value, at::IntArrayRef shape) {
  if (value.known.is_tensor()) return placed(constant(value.known.tensor().expand(shape)));
  return value.count() == element_count(shape) ? placed(value) : gathered(places_of(value).expand(shape), {value});
}

Instructions& Builder::list_for(const Register& result) {
  if (branch_) return *branch_;
  return result.varies ? program.body : program.setup;
}

void Builder::emit(const Register& result, std::function<void(const Machine&)> action) {
  list_for(result).push_back({.other = std::move(action)});
}

// Whole vectors are the fastest to write, and the result has room for them.
void Builder::emit(const Register& result, simd::SpanOp op, const Operands& operands) {
  Instruction step{.op = op, .out = narrow(result.offset), .count = narrow(in_whole_vectors(result.places()))};
  for (size_t i = 0; i < operands.size(); ++i) step.operands[i] = narrow(operands[i].offset);
  list_for(result).push_back(std::move(step));
}

Instruction Builder::copy(const Register& to, const Register& from) {
  require(to.type == from.type && to.shape == from.shape, "a value changes its type or shape");
  return {simd::span_op("Copy"), narrow(to.offset), {narrow(from.offset)}, narrow(in_whole_vectors(to.places()))};
}

Instructions Builder::conditionally(const std::function<void()>& build) {
  Instructions instructions;
  Instructions* outer = std::exchange(branch_, &instructions);
  build();
  branch_ = outer;
  return instructions;
}

}  // namespace rushlight::fast
