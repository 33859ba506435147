#include "kernels/pointwise/stream.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "kernels/simd/bytes.h"

namespace rushlight::kernels {
namespace {

// A block is 1 KB, so that the registers of a long stream stay in the first-level cache.
constexpr int64_t kBlock = 256;
constexpr int64_t kLineFloats = 16;
constexpr int64_t kPrefetchDistance = 4 * kBlock;

std::optional<at::DimVector> broadcast_shape(const Stream::Operands& operands) {
  at::DimVector shape;
  try {
    for (const Tensor* operand : operands) {
      if (operand->dim() > 0 && operand->sizes() != shape) shape = at::infer_size_dimvector(shape, operand->sizes());
    }
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return shape;
}

// The result is laid out like the first operand of its own size, so that channels-last stays so.
Tensor allocate_result(const Stream::Operands& operands, at::IntArrayRef shape, at::ScalarType dtype) {
  Tensor y = allocate(shape, dtype);
  const auto* like = std::ranges::find_if(
      operands, [&](const Tensor* x) { return x->sizes() == shape && x->is_non_overlapping_and_dense(); });
  if (like != operands.end() && !(*like)->is_contiguous())
    y.unsafeGetTensorImpl()->set_sizes_and_strides(shape, (*like)->strides());
  return y;
}

}  // namespace

// An operand, read in the order in which the result lies in memory.
class Stream::Source {
 public:
  Source(const Tensor& x, const Tensor& y, at::IntArrayRef axes_innermost_first)
      : data_(x.const_data_ptr()), has_bytes_(x.scalar_type() != at::kFloat) {
    for (const int64_t axis : axes_innermost_first) {
      const int64_t own = axis - (y.dim() - x.dim());
      const int64_t stride = own < 0 || x.size(own) == 1 ? 0 : x.stride(own);
      if (!sizes_.empty() && stride == sizes_.back() * strides_.back()) {
        sizes_.back() *= y.size(axis);
      } else {
        sizes_.push_back(y.size(axis));
        strides_.push_back(stride);
      }
    }
    if (sizes_.empty()) std::tie(sizes_, strides_) = std::pair(at::DimVector{1}, at::DimVector{0});
  }

  bool is_uniform() const { return sizes_.size() == 1 && strides_[0] == 0; }
  /// Null unless the elements lie in memory as floats in the result's order.
  const float* in_place() const {
    return sizes_.size() == 1 && strides_[0] == 1 && !has_bytes_ ? static_cast<const float*>(data_) : nullptr;
  }

  /// The elements from `first` on: where they are, or else copied to `buffer`.
  const float* read(int64_t first, int64_t count, float* buffer) const {
    for (int64_t done = 0; done < count;) {
      int64_t offset = 0;
      int64_t rest = first + done;
      const int64_t run = std::min(sizes_[0] - rest % sizes_[0], count - done);
      for (size_t i = 0; i < sizes_.size(); rest /= sizes_[i++]) offset += rest % sizes_[i] * strides_[i];
      if (!has_bytes_ && strides_[0] == 1 && run == count) return static_cast<const float*>(data_) + offset;
      has_bytes_ ? copy(static_cast<const uint8_t*>(data_) + offset, run, buffer + done)
                 : copy(static_cast<const float*>(data_) + offset, run, buffer + done);
      done += run;
    }
    return buffer;
  }

 private:
  template <class T>
  void copy(const T* from, int64_t count, float* to) const {
    const int64_t stride = strides_[0];
    if (stride == 1) {
      if constexpr (std::is_same_v<T, float>) {
        std::copy_n(from, count, to);
      } else {
        simd::bytes().widen(to, from, count, 0);
      }
    } else if (stride == 0) {
      const auto first = static_cast<float>(*from);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] = first;
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(from[i * stride]);
    }
  }

  const void* data_;
  bool has_bytes_;
  at::DimVector sizes_;
  at::DimVector strides_;
};

Tensor Stream::operator()(const Operands& operands) const {
  const std::optional<at::DimVector> shape = broadcast_shape(operands);
  if (!shape) return {};

  Tensor y = allocate_result(operands, *shape, result_dtype_);
  at::DimVector axes;
  for (int64_t axis = 0; axis < y.dim(); ++axis) {
    if (y.size(axis) != 1) axes.push_back(axis);
  }
  std::ranges::sort(axes, {}, [&](int64_t axis) { return y.stride(axis); });
  std::vector<Source> sources;
  sources.reserve(operands.size());
  for (const Tensor* operand : operands) sources.emplace_back(*operand, y, axes);
  parallel_ranges(ceil_div(y.numel(), kBlock), kBlock * (1 + std::ssize(steps_)), [&](int64_t begin, int64_t end) {
    if (begin < end) run_blocks(sources, y, begin * kBlock, std::min(end * kBlock, y.numel()));
  });
  return y;
}

void Stream::run_blocks(const std::vector<Source>& sources, const Tensor& y, int64_t begin, int64_t end) const {
  const size_t register_count = sources.size() + steps_.size();
  const Scratch scratch(static_cast<int64_t>(register_count) * kBlock);
  float* blocks = scratch.data();
  const auto buffer = [&](size_t index) { return blocks + index * kBlock; };
  c10::SmallVector<const float*, 32> registers;
  for (size_t i = 0; i < register_count; ++i) registers.push_back(buffer(i));
  float* floats_out = result_dtype_ == at::kFloat ? y.data_ptr<float>() : nullptr;
  c10::SmallVector<const float*, 8> streamed;
  if (floats_out) streamed.push_back(floats_out);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i].is_uniform()) sources[i].read(begin, std::min(kBlock, end - begin), buffer(i));
    if (sources[i].in_place()) streamed.push_back(sources[i].in_place());
  }
  // The steps touch memory only in bursts, so what a later block needs is asked for a little before each step.
  const int64_t share = ceil_div(kBlock / kLineFloats, std::ssize(steps_)) * kLineFloats;

  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t count = std::min(kBlock, end - first);
    for (size_t i = 0; i < sources.size(); ++i) {
      if (const float* data = sources[i].in_place()) {
        registers[i] = data + first;
      } else if (!sources[i].is_uniform()) {
        registers[i] = sources[i].read(first, count, buffer(i));
      }
    }
    int64_t ahead = first + kPrefetchDistance;
    const int64_t horizon = std::min(ahead + kBlock, end);
    for (const Step& step : steps_) {
      for (const int64_t stop = std::min(ahead + share, horizon); ahead < stop; ahead += kLineFloats) {
        for (const float* data : streamed) __builtin_prefetch(data + ahead);
      }
      float* out = floats_out && &step == &steps_.back() ? floats_out + first : buffer(step.result);
      step.op(out, registers[step.operands[0]], registers[step.operands[1]], registers[step.operands[2]], count);
    }
    if (!floats_out) simd::bytes().narrow(static_cast<uint8_t*>(y.data_ptr()) + first, registers.back(), count);
  }
}

}  // namespace rushlight::kernels
