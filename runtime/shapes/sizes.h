#pragma once

#include <cstdint>

namespace rushlight {

/// Division that rounds toward positive infinity, for a positive divisor.
inline int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return dividend / divisor + (dividend % divisor > 0 ? 1 : 0);
}

}  // namespace rushlight
