// Moving elements in ways that keep an image's channels last.
#pragma once

#include "kernels/common.h"

namespace rushlight::kernels {

/// Into pooled memory, on several threads, and channels-last if the first part is, or is a slice of such an image. That
/// part is not empty. The result is undefined if the shapes or types do not fit together.
Tensor join_parts(Tensors parts, size_t axis);

/// Swaps the axes 1 and 2 of [batch, groups, members, height, width], so that merging them afterwards gives a
/// channels-last view. The result is undefined unless `x` has its channels last too.
Tensor shuffle_channels(const Tensor& x);

}  // namespace rushlight::kernels
