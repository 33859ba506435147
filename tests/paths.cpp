// The only file that is compiled with the paths and options of this build.
#include "tests/support.h"

namespace rushlight::test {

fs::path source_folder() { return SOURCE_FOLDER; }
fs::path& conformance_folder() {
  static fs::path folder = CONFORMANCE_FOLDER;
  return folder;
}
fs::path example_operators() { return EXAMPLE_OPERATORS; }
fs::path program_path() { return PROGRAM; }
bool multiplies_bfloat16() {
#if defined(__x86_64__) && WITH_ONEDNN
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}
bool decodes_images() { return WITH_IMAGES; }

}  // namespace rushlight::test
