// What a step of decoding does before it attends.
#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// `past` and then `added` along an axis. They differ in no other size, and have one type. A `past` that has room grows
/// in place. Otherwise it is copied: into a tensor with room if `keeps_room`, and else into a contiguous one.
Tensor append(const Tensor& past, const Tensor& added, int64_t axis, bool keeps_room);

/// Tables of the cosines and the sines by which each pair of features turns, with a row for each position.
struct Rotation {
  Tensor cos;
  Tensor sin;
  bool is_interleaved = false;
};

/// Turns [batch, heads, length, size] with dense rows. `firsts` has the position of each item's first token.
Tensor rotate_heads(const Tensor& x, at::IntArrayRef firsts, const Rotation& rotation);

}  // namespace rushlight::kernels
