#include "runtime/exec/accelerator.h"

#include <dlfcn.h>

#include <string_view>

#include "rushlight/error.h"

namespace rushlight {
namespace {

const Accelerator* private_accelerator = nullptr;

const Accelerator* load_cuda_module() {
  if (std::string_view(RUSHLIGHT_CUDA_MODULE).empty()) return nullptr;
  void* module = dlopen(RUSHLIGHT_CUDA_MODULE, RTLD_NOW);
  if (!module) fail("cannot load the CUDA module: {}", dlerror());
  return reinterpret_cast<decltype(&rushlight_cuda_accelerator)>(dlsym(module, "rushlight_cuda_accelerator"))();
}

}  // namespace

const Accelerator* accelerator_of(at::Device device) {
  if (!device.is_cuda()) return device.is_privateuseone() ? private_accelerator : nullptr;
  static const Accelerator* const kCuda = load_cuda_module();
  return kCuda;
}

void set_private_accelerator(const Accelerator* accelerator) { private_accelerator = accelerator; }

}  // namespace rushlight
