// Tensors that can grow along one axis without being copied.
#include <ATen/ATen.h>

#include <atomic>

#include "rushlight/memory.h"

namespace rushlight {
namespace {

// Growing by half each time copies each element three times in all. A short tensor gets more, which costs little.
constexpr int64_t kLeastRoom = 16;

struct Room {
  at::Tensor whole;
  int64_t axis;
  std::atomic<int64_t> taken;  // The size along the axis of the longest tensor that was handed out.
};

void release(void* room) { delete static_cast<Room*>(room); }

Room* room_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().data_ptr().cast_context<Room>(release) : nullptr;
}

}  // namespace

at::Tensor allocate_with_room(at::IntArrayRef shape, at::ScalarType dtype, int64_t axis) {
  std::vector<int64_t> capacity = shape.vec();
  const int64_t size = shape[static_cast<size_t>(axis)];
  capacity[static_cast<size_t>(axis)] += std::max(size / 2, kLeastRoom);
  const at::Tensor whole = allocate(capacity, dtype);
  return at::for_blob(whole.data_ptr(), capacity)
      .context(new Room{whole, axis, size}, release)
      .options(whole.options())
      .make_tensor()
      .narrow(axis, 0, size);
}

bool has_room(const at::Tensor& tensor) { return room_of(tensor) != nullptr; }

at::Tensor grow_in_place(const at::Tensor& tensor, int64_t axis, int64_t more) {
  Room* room = room_of(tensor);
  if (!room || room->axis != axis || tensor.strides() != room->whole.strides()) return {};
  int64_t size = tensor.size(axis);
  at::DimVector shape(tensor.sizes());
  shape[static_cast<size_t>(axis)] = room->whole.size(axis);
  const bool is_whole =
      shape == room->whole.sizes() && tensor.storage_offset() == 0 && tensor.dtype() == room->whole.dtype();
  if (!is_whole || size + more > room->whole.size(axis) || !room->taken.compare_exchange_strong(size, size + more))
    return {};
  shape[static_cast<size_t>(axis)] = size + more;
  return tensor.as_strided(shape, tensor.strides());
}

}  // namespace rushlight
