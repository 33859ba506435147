#pragma once

#include <ATen/core/Tensor.h>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

/// An uninitialized host tensor. Large blocks come from a pool, which spares a repeated run their page faults.
at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous);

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
