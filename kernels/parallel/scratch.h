#pragma once

#include "rushlight/tensor.h"

namespace rushlight::kernels {

/// Uninitialized floats for a kernel's own use. Each thread keeps a few blocks, so that this mostly takes no lock and
/// finds memory that is in the thread's cache.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t floats);

  /// How many floats there is room for.
  int64_t size() const { return block_.defined() ? block_.numel() : 0; }
  template <class T = float>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  Tensor block_;
  void* data_ = nullptr;
};

}  // namespace rushlight::kernels
