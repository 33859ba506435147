#pragma once

#include <ATen/core/Tensor.h>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

/// An uninitialized host tensor. Large blocks come from a pool, which spares a repeated run their page faults.
at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous);

/// The same, with room after the end of one axis. So the tensor is not contiguous if an earlier axis is longer than 1.
at::Tensor allocate_with_room(at::IntArrayRef shape, at::ScalarType dtype, int64_t axis);
/// Whether the tensor lies in such memory.
bool has_room(const at::Tensor& tensor);
/// The tensor with so many uninitialized positions more on the axis, in the same memory. Undefined if there is no room
/// there, or if another tensor has already taken it. So no element that any tensor shows is handed out again.
at::Tensor grow_in_place(const at::Tensor& tensor, int64_t axis, int64_t more);

/// The most bytes that one tensor may take: half of the machine's memory, or of the container's if that is less.
size_t allocation_limit();
/// Holds libtorch's own kernels to that limit too. It wraps the allocator of the whole process, so only a
/// program should call it, not a library.
void limit_libtorch_allocations();

/// Returns the pool's idle blocks to the operating system.
void release_idle_memory();

/// Whether nothing else can see the tensor's elements.
inline bool is_unshared(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1;
}

}  // namespace RUSHLIGHT_API rushlight
