#include <hwy/targets.h>

#include <catch2/catch_session.hpp>

#include "tests/simulated_device.h"
#include "tests/support.h"

int main(int count, char** words) {
  Catch::Session session;
  std::string widest;
  std::string seeds;
  std::string cases = rushlight::test::conformance_folder().string();
  session.cli(session.cli() | Catch::Clara::Opt(widest, "avx2|sse2")["--widest"]("use no wider vector instructions") |
              Catch::Clara::Opt(seeds, "folder")["--seeds"]("save the models that the tests make, for the fuzzer") |
              Catch::Clara::Opt(rushlight::test::real_device_name,
                                "cuda")["--device"]("use this in place of the simulated device") |
              Catch::Clara::Opt(cases, "folder")["--cases"]("where ONNX's test cases are"));
  if (const int status = session.applyCommandLine(count, words); status != 0) return status;
  rushlight::test::seed_folder = seeds;
  rushlight::test::conformance_folder() = cases;
  // Better instruction sets have lower bits.
  if (!widest.empty()) hwy::DisableTargets((widest == "avx2" ? HWY_AVX2 : HWY_SSE2) - 1);
  return session.run();
}
