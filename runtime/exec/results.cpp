#include "runtime/exec/results.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "rushlight/carrier.h"
#include "rushlight/memory.h"
#include "support/text.h"

namespace rushlight {
namespace {

// A view keeps all of its parent alive. A little more than its own size is not worth a copy.
bool holds_spare_memory(const Tensor& tensor) {
  constexpr size_t kSpareShare = 8;
  return tensor.storage().nbytes() > tensor.nbytes() + tensor.nbytes() / kSpareShare;
}

Value copy_of(const Value& value) {
  const Carrier carrier(Carry::kBits, {&value, 1});
  const Tensor source = carrier.encode(value);
  const Tensor copy =
      source.is_cpu() ? allocate(source.sizes(), source.scalar_type()) : at::empty(source.sizes(), source.options());
  return carrier.decode(copy.copy_(source));
}

// An output may be a weight, an input, a cached value or a view of another value.
void make_private(Value& value) {
  if (value.is_sequence()) {
    std::ranges::for_each(value.sequence_to_edit().items, make_private);
  } else if (value.is_map()) {
    Map map = value.map();
    make_private(map.keys);
    make_private(map.values);
    value = std::move(map);
  } else if (value.is_tensor() &&
             (!value.tensor().is_contiguous() || !is_unshared(value.tensor()) || holds_spare_memory(value.tensor()))) {
    value = copy_of(value);
  }
}

// By their addresses, since two tensors that were made from one array have a storage each.
bool may_overlap(const Value& a, const Value& b) {
  if (a.is_sequence())
    return std::ranges::any_of(a.sequence().items, [&](const Value& item) { return may_overlap(item, b); });
  if (!a.is_tensor() || !b.is_tensor()) return false;
  const auto extent = [](const Tensor& x) {
    const auto begin = reinterpret_cast<uintptr_t>(x.const_data_ptr());
    return std::pair(begin, begin + at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize()));
  };
  const auto [a_begin, a_end] = extent(a.tensor());
  const auto [b_begin, b_end] = extent(b.tensor());
  return std::max(a_begin, b_begin) < std::min(a_end, b_end);
}

bool is_same_memory(const Value& a, const Value& b) {
  return a.is_tensor() && b.is_tensor() && a.tensor().const_data_ptr() == b.tensor().const_data_ptr() &&
         a.tensor().dtype() == b.tensor().dtype() && a.shape() == b.shape() &&
         a.tensor().strides() == b.tensor().strides();
}

void deliver(const Value& result, const Value& destination) {
  require(result.element_type() == destination.element_type() && result.shape() == destination.shape(),
          "it is {}, but its destination is {}", describe(result), describe(destination));
  const Carrier carrier(Carry::kBits, {&result, 1});
  if (!is_same_memory(result, destination)) carrier.encode(destination).copy_(carrier.encode(result));
}

}  // namespace

Value as_argument(const std::string& name, Value value, const Feeds& feeds, const RunOptions& options) {
  if (!value.is_tensor() || !value.tensor().is_cpu() || options.record_gradients || has_room(value.tensor()))
    return value;
  const auto receives = [&](const auto& destination) { return is_same_memory(value, destination.second); };
  const auto is_fed_too = [&](const auto& other) { return other.first != name && may_overlap(other.second, value); };
  const bool is_given =
      std::ranges::contains(options.given_away, name) || std::ranges::any_of(options.destinations, receives);
  if (!is_given || std::ranges::any_of(feeds, is_fed_too)) return value;
  const Tensor& x = value.tensor();
  return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), [owner = x](void*) {}, x.options());
}

void hand_over(std::vector<Value>& results, const std::vector<ValueInfo>& outputs, const RunOptions& options) {
  if (!lends_memory(options)) {
    std::ranges::for_each(results, make_private);
    return;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Value& result = results[i];
    const auto would_overwrite = [&](const auto& entry) {
      return may_overlap(result, entry.second) &&
             !(entry.first == outputs[i].name && is_same_memory(result, entry.second));
    };
    if (result.is_tensor() && std::ranges::any_of(options.destinations, would_overwrite)) result = copy_of(result);
    const bool keeps_room = !options.given_away.empty() && result.is_tensor() && has_room(result.tensor());
    if (!keeps_room && !options.destinations.contains(outputs[i].name)) make_private(result);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const auto found = options.destinations.find(outputs[i].name);
    if (found == options.destinations.end()) continue;
    in_context([&] { return text("output '{}'", found->first); }, [&] { deliver(results[i], found->second); });
    results[i] = found->second;
  }
}

void check_destinations(const Feeds& destinations, const std::vector<ValueInfo>& outputs) {
  for (const auto& entry : destinations) {
    const auto& [name, value] = entry;
    require(std::ranges::contains(outputs, name, &ValueInfo::name), "the model has no output '{}'", name);
    require(value.is_tensor() && at::has_internal_overlap(value.tensor()) != at::MemOverlap::Yes,
            "the destination of '{}' must be a tensor with a place for each element", name);
    for (const auto& [other_name, other] : destinations)
      require(other_name == name || !may_overlap(value, other), "the destinations of '{}' and '{}' overlap", name,
              other_name);
  }
}

}  // namespace rushlight
