// The only file that is compiled with the paths of this build.
#include "tests/support.h"

namespace rushlight::test {

fs::path source_folder() { return SOURCE_FOLDER; }
fs::path conformance_folder() { return CONFORMANCE_FOLDER; }
fs::path example_operators() { return EXAMPLE_OPERATORS; }
fs::path program_path() { return PROGRAM; }

}  // namespace rushlight::test
