// The instruction sets that the kernels are compiled for. Include this before Highway.
#pragma once

// Each further one costs build time and gains little. Scalable vectors cannot be kept in arrays.
#define HWY_DISABLED_TARGETS                                                                              \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128 | HWY_RVV)
