// The CUDA module: the only code that needs CUDA's headers. A libtorch without CUDA never loads it.
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <dlfcn.h>

#include <filesystem>
#include <format>

#include "cuda/graph.h"

namespace rushlight::cuda {
namespace {

std::filesystem::path folder_of(const void* symbol) {
  Dl_info library{};
  return dladdr(symbol, &library) != 0 ? std::filesystem::path(library.dli_fname).parent_path() : "";
}

// libtorch compiles some kernels, such as ReduceProd's, at their first use. The compiler then opens its built-ins by
// name alone, and in PyPI's packages they are on no search path. A library that is already loaded needs none.
void load_compiler_builtins() {
  const auto torch_folder = folder_of(reinterpret_cast<const void*>(&at::cuda::getDeviceProperties));
  void* bridge = dlopen((torch_folder / "libcaffe2_nvrtc.so").c_str(), RTLD_LAZY);
  void* version_of = bridge ? dlsym(bridge, "nvrtcVersion") : nullptr;
  int major = 0;
  int minor = 0;
  if (!version_of || reinterpret_cast<int (*)(int*, int*)>(version_of)(&major, &minor) != 0) return;
  dlopen((folder_of(version_of) / std::format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_LAZY);
}

class Cuda final : public Accelerator {
 public:
  Cuda() { load_compiler_builtins(); }

  std::unique_ptr<Recording> record(at::Device device, const std::function<void()>& work) const override {
    return capture_graph(device.index(), work);
  }
  bool is_recording(at::Device /*device*/) const override {
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
  size_t memory_size(at::Device device) const override {
    return at::cuda::getDeviceProperties(device.index())->totalGlobalMem;
  }
};

}  // namespace
}  // namespace rushlight::cuda

const rushlight::Accelerator* rushlight_cuda_accelerator() {
  static const rushlight::cuda::Cuda kCuda;
  return &kCuda;
}
