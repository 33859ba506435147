#include "kernels/layout.h"

#include <algorithm>

#include "kernels/conv/image.h"

namespace rushlight::kernels {

Tensor join_parts(Tensors parts, size_t axis) {
  const Tensor first = parts[0];
  const bool by_pixel = axis == 1 && first.dim() >= 3 && first.stride(1) == 1 && !first.is_contiguous();
  at::DimVector shape(first.sizes());
  int64_t total = 0;
  for (Tensor& part : parts) {
    if (part.dim() != first.dim() || part.scalar_type() != first.scalar_type()) return {};
    total += shape[axis] = part.sizes()[axis];
    if (part.sizes() != shape) return {};
    part = by_pixel ? to_channels_last(part) : dense(part);
  }
  shape[axis] = total;
  Tensor y = by_pixel ? allocate_channels_last(shape, first.scalar_type()) : allocate(shape, first.scalar_type());
  const int64_t inner = y.element_size() * (by_pixel ? 1 : element_count(y.sizes().slice(axis + 1)));  // In bytes.
  const int64_t length = total * inner;  // Of a row, to which each part gives a piece.
  parallel_ranges(y.numel(), 2, [&, out = static_cast<char*>(y.data_ptr())](int64_t begin, int64_t end) {
    begin *= y.element_size();
    end *= y.element_size();
    for (int64_t row = begin / length, next = row * length; next < end; ++row) {
      for (const Tensor& part : parts) {
        const int64_t count = part.sizes()[axis] * inner;
        const int64_t from = std::max(begin, next);
        const int64_t to = std::min(end, next + count);
        if (from < to)
          std::copy_n(static_cast<const char*>(part.const_data_ptr()) + row * count + from - next, to - from,
                      out + from);
        next += count;
      }
    }
  });
  return y;
}

Tensor shuffle_channels(const Tensor& x) {
  if (x.dim() != 5 || x.numel() == 0 || !x.permute({0, 3, 4, 1, 2}).is_contiguous()) return {};
  const int64_t groups = x.size(1);
  const int64_t members = x.size(2);
  const Tensor y = allocate({x.size(0), x.size(3), x.size(4), members, groups});
  parallel_ranges(x.numel() / (groups * members), 4 * groups * members, [&](int64_t begin, int64_t end) {
    const float* in = floats(x) + begin * groups * members;
    float* out = y.data_ptr<float>() + begin * groups * members;
    for (int64_t pixel = begin; pixel < end; ++pixel, out += groups * members) {
      for (int64_t group = 0; group < groups; ++group) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < members; ++i) out[i * groups + group] = *in++;
      }
    }
  });
  return y.permute({0, 3, 4, 1, 2});
}

}  // namespace rushlight::kernels
