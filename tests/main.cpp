#include <hwy/targets.h>

#include <catch2/catch_session.hpp>

int main(int count, char** words) {
  Catch::Session session;
  std::string widest;
  session.cli(session.cli() | Catch::Clara::Opt(widest, "avx2|sse2")["--widest"]("use no wider vector instructions"));
  if (const int status = session.applyCommandLine(count, words); status != 0) return status;
  // Better instruction sets have lower bits.
  if (!widest.empty()) hwy::DisableTargets((widest == "avx2" ? HWY_AVX2 : HWY_SSE2) - 1);
  return session.run();
}
