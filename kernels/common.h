// What all tuned kernels share.
#pragma once

#include <ATen/ATen.h>

#include <atomic>
#include <mutex>

#include "kernels/parallel/scratch.h"
#include "kernels/parallel/tiler.h"
#include "kernels/simd/simd.h"
#include "runtime/shapes/sizes.h"
#include "rushlight/error.h"
#include "rushlight/memory.h"
#include "rushlight/shape_cache.h"
#include "rushlight/tensor.h"
#include "support/text.h"

namespace rushlight::kernels {

/// A uint8 and its zero point are larger by this than the int8 and the zero point that stand for the same number.
inline constexpr int32_t kHalfOfAByte = 128;

inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

inline const float* floats(const Tensor& tensor) { return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr; }

/// Whether a weight is a whole number or a simple fraction such as 3/16, as in a filter that counts, blurs or takes
/// differences. The products of such weights with whole numbers add up exactly, and models rely on that.
bool is_exact_weight(float weight);

/// The tensor itself if it has this layout, and otherwise a pooled copy that has.
Tensor dense(const Tensor& x, at::MemoryFormat format = at::MemoryFormat::Contiguous);

/// The tensor itself if its elements fill a stretch of memory in any order, and otherwise a contiguous copy.
inline Tensor without_gaps(const Tensor& x) { return x.is_non_overlapping_and_dense() ? x : dense(x); }
/// Whether two tensors have one shape, and each element lies at the same offset in both.
bool have_one_layout(const Tensor& a, const Tensor& b);
/// An uninitialized tensor with the shape and the strides of `x`, which has no gaps.
Tensor allocate_like(const Tensor& x, at::ScalarType dtype);

/// Floats as float16, or the reverse. The layout stays, unless it has gaps.
Tensor other_width(const Tensor& x);

/// Applies an epilogue to sums that another library has written, in rows of `columns`.
void finish_rows(const Tensor& y, int64_t columns, const simd::Epilogue& epilogue);

/// A value that is made when it is first needed, once, whichever thread asks.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(const Make& make) const {
    if (!state_->is_made.load(std::memory_order_acquire)) {
      const std::scoped_lock lock(state_->mutex);
      if (!state_->value) state_->value = std::make_unique<T>(make());
      state_->is_made.store(true, std::memory_order_release);
    }
    return *state_->value;
  }

 private:
  struct State {
    std::atomic<bool> is_made = false;
    std::mutex mutex;
    std::unique_ptr<T> value;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

/// What a kernel has prepared for each shape of its input. `T::bytes()` counts toward the budget of all such caches.
template <class T>
class PerShape {
 public:
  template <class Prepare>
  std::shared_ptr<const T> get(at::IntArrayRef shape, const Prepare& prepare) const {
    ShapeKey key;
    key.add(shape);
    return cache_->get(key, prepare, [](const T& prepared) { return prepared.bytes(); });
  }

 private:
  std::shared_ptr<const ShapeCache<T>> cache_ = std::make_shared<ShapeCache<T>>();
};

}  // namespace rushlight::kernels
