// Finding a device, copying to it, and waiting for it.
#include "runtime/exec/streams.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <filesystem>
#include <mutex>

#include "rushlight/error.h"
#include "support/text.h"

namespace rushlight {
namespace {

std::filesystem::path folder_of(const void* symbol) {
  Dl_info library{};
  return dladdr(symbol, &library) != 0 ? std::filesystem::path(library.dli_fname).parent_path() : "";
}

// libtorch compiles some CUDA kernels, such as ReduceProd's, at their first use. The compiler then opens its built-ins
// by name alone, and in PyPI's packages they are on no search path. A library that is already loaded needs none.
void load_compiler_builtins() {
  const auto torch_folder = folder_of(reinterpret_cast<const void*>(&at::globalContext));
  void* bridge = dlopen((torch_folder / "libcaffe2_nvrtc.so").c_str(), RTLD_LAZY);
  void* version_of = bridge ? dlsym(bridge, "nvrtcVersion") : nullptr;
  int major = 0;
  int minor = 0;
  if (!version_of || reinterpret_cast<int (*)(int*, int*)>(version_of)(&major, &minor) != 0) return;
  dlopen((folder_of(version_of) / text("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_LAZY);
}

}  // namespace

at::Device resolve_device(at::Device device) {
  if (device.is_cpu()) return at::kCPU;
  require(!device.is_cuda() || at::hasCUDA(),
          "CUDA is not available: this libtorch was built without it, or finds no GPU");
  static std::once_flag loaded;
  if (device.is_cuda()) std::call_once(loaded, load_compiler_builtins);
  const c10::impl::VirtualGuardImpl devices(device.type());
  require(device.index() < devices.deviceCount(), "there is no device {}", device.str());
  return device.has_index() ? device : devices.getDevice();
}

c10::Stream current_stream(at::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

Tensor upload(const Tensor& tensor, const at::TensorOptions& options) {
  if (!tensor.is_cpu() || options.device().is_cpu()) return tensor.to(options);
  // A device can fetch only from pinned memory by itself. libtorch never gives that back, so large copies wait instead.
  constexpr size_t kMostStagedBytes = size_t{4} << 20;
  if (tensor.nbytes() > kMostStagedBytes) return tensor.to(options);
  const auto staging = tensor.options().merge_in(options).device(at::kCPU).pinned_memory(true);
  return at::empty(tensor.sizes(), staging).copy_(tensor).to(options.device(), /*non_blocking=*/true);
}

void synchronize(at::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(resolve_device(device).index());
}

}  // namespace rushlight
