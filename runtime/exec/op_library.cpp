#include <dlfcn.h>

#include "rushlight/registry.h"
#include "support/text.h"

namespace rushlight {

void Registry::load_library(const std::filesystem::path& path) {
  // An absolute path keeps the loader from searching. The library stays loaded, as kernels point into it.
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW);
  if (!library) fail("cannot load the operator library: {}", dlerror());
  auto* add_operators = reinterpret_cast<decltype(&rushlight_add_operators)>(dlsym(library, "rushlight_add_operators"));
  require(add_operators != nullptr, "'{}' does not define rushlight_add_operators", path.string());
  in_context([&] { return text("'{}'", path.string()); }, [&] { add_operators(*this); });
}

}  // namespace rushlight
