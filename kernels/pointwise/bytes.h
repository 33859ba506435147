// Pointwise functions that take and give uint8. A result is laid out like its operands.
#pragma once

#include "kernels/common.h"
#include "kernels/simd/bytes.h"

namespace rushlight::kernels {

/// `table` has an entry for each of the 256 bytes.
Tensor look_up(const Tensor& x, const Tensor& table);
/// The result is undefined unless the two have one shape and one layout, without gaps.
Tensor add_bytes(const Tensor& a, const Tensor& b, const simd::ByteSum& sum);
/// int8 as the uint8 that is larger by 128, or the reverse.
Tensor flip_signedness(const Tensor& x);

}  // namespace rushlight::kernels
