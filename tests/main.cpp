#include <hwy/targets.h>

#include <catch2/catch_session.hpp>

#include "tests/support.h"

int main(int count, char** words) {
  Catch::Session session;
  std::string widest;
  std::string seeds;
  session.cli(session.cli() | Catch::Clara::Opt(widest, "avx2|sse2")["--widest"]("use no wider vector instructions") |
              Catch::Clara::Opt(seeds, "folder")["--seeds"]("save the models that the tests make, for the fuzzer"));
  if (const int status = session.applyCommandLine(count, words); status != 0) return status;
  rushlight::test::seed_folder = seeds;
  // Better instruction sets have lower bits.
  if (!widest.empty()) hwy::DisableTargets((widest == "avx2" ? HWY_AVX2 : HWY_SSE2) - 1);
  return session.run();
}
