#include "kernels/attention/cache.h"

#include <cstring>

namespace rushlight::kernels {
namespace {

// Whether the axes from this one on lie in memory as in a contiguous tensor.
bool is_contiguous_from(const Tensor& x, int64_t first) {
  for (int64_t axis = x.dim() - 1, stride = 1; axis >= first; stride *= x.size(axis--)) {
    if (x.size(axis) != 1 && x.stride(axis) != stride) return false;
  }
  return true;
}

// The offset in bytes of a slab, which is all that lies at one position of the axes before `axis`.
int64_t slab_offset(const Tensor& x, int64_t axis, int64_t slab) {
  int64_t offset = 0;
  for (; axis-- > 0; slab /= x.size(axis)) offset += slab % x.size(axis) * x.stride(axis);
  return offset * x.element_size();
}

// Writes `part` into `whole` from a position of the axis on.
void place(const Tensor& whole, const Tensor& given, int64_t axis, int64_t position) {
  if (given.numel() == 0) return;
  const Tensor part = is_contiguous_from(given, axis) ? given : dense(given);
  const int64_t slab_bytes = element_count(part.sizes().slice(axis)) * part.element_size();
  char* out = static_cast<char*>(whole.data_ptr()) + position * whole.stride(axis) * whole.element_size();
  const auto* in = static_cast<const char*>(part.const_data_ptr());
  parallel_ranges(part.numel(), 2, [&](int64_t first, int64_t last) {
    for (int64_t next = first * part.element_size(), end = last * part.element_size(); next < end;) {
      const int64_t slab = next / slab_bytes;
      const int64_t within = next % slab_bytes;
      const int64_t count = std::min(slab_bytes - within, end - next);
      std::memcpy(out + slab_offset(whole, axis, slab) + within, in + slab_offset(part, axis, slab) + within,
                  static_cast<size_t>(count));
      next += count;
    }
  });
}

// The members of a pair lie `partner` apart, and the pairs `kStep`.
template <int64_t kStep>
void rotate_row(float* out, const float* in, const float* cos, const float* sin, int64_t pairs, int64_t partner) {
#pragma omp simd
  for (int64_t i = 0; i < pairs; ++i) {
    const float first = in[i * kStep];
    const float second = in[i * kStep + partner];
    out[i * kStep] = first * cos[i] - second * sin[i];
    out[i * kStep + partner] = first * sin[i] + second * cos[i];
  }
}

}  // namespace

Tensor append(const Tensor& past, const Tensor& added, int64_t axis, bool keeps_room) {
  at::DimVector shape(past.sizes());
  shape[static_cast<size_t>(axis)] += added.size(axis);
  Tensor present = grow_in_place(past, axis, added.size(axis));
  if (!present.defined()) {
    present = keeps_room ? allocate_with_room(shape, past.scalar_type(), axis) : allocate(shape, past.scalar_type());
    place(present, past, axis, 0);
  }
  place(present, added, axis, past.size(axis));
  return present;
}

Tensor rotate_heads(const Tensor& x, at::IntArrayRef firsts, const Rotation& rotation) {
  const int64_t heads = x.size(1);
  const int64_t length = x.size(2);
  const int64_t size = x.size(3);
  const int64_t pairs = rotation.cos.size(1);
  Tensor y = allocate(x.sizes());
  parallel_ranges(x.numel() / size, 4 * size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t item = row / length / heads;
      const int64_t token = row % length;
      const float* in = floats(x) + item * x.stride(0) + row / length % heads * x.stride(1) + token * x.stride(2);
      float* out = y.data_ptr<float>() + row * size;
      const int64_t angles = (firsts[static_cast<size_t>(item)] + token) * pairs;
      const float* cos = floats(rotation.cos) + angles;
      const float* sin = floats(rotation.sin) + angles;
      rotation.is_interleaved ? rotate_row<2>(out, in, cos, sin, pairs, 1)
                              : rotate_row<1>(out, in, cos, sin, pairs, pairs);
      std::copy(in + 2 * pairs, in + size, out + 2 * pairs);
    }
  });
  return y;
}

}  // namespace rushlight::kernels
