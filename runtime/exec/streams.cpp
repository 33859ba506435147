// Finding a device, copying to it, and waiting for it.
#include "runtime/exec/streams.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/exec/replay.h"

namespace rushlight {

at::Device resolve_device(at::Device device) {
  if (device.is_cpu()) return at::kCPU;
  require(!device.is_cuda() || at::hasCUDA(),
          "CUDA is not available: this libtorch was built without it, or finds no GPU");
  const c10::impl::VirtualGuardImpl devices(device.type());
  require(device.index() < devices.deviceCount(), "there is no device {}", device.str());
  return device.has_index() ? device : devices.getDevice();
}

c10::Stream current_stream(at::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

Tensor upload(const Tensor& tensor, const at::TensorOptions& options) {
  if (!tensor.is_cpu() || options.device().is_cpu()) return tensor.to(options);
  if (RecordingScope* recording = RecordingScope::current()) return recording->constant(tensor, options);
  // A device can fetch only from pinned memory by itself. libtorch never gives that back, so large copies wait instead.
  constexpr size_t kMostStagedBytes = size_t{4} << 20;
  if (tensor.nbytes() > kMostStagedBytes) return tensor.to(options);
  const auto staging = tensor.options().merge_in(options).device(at::kCPU).pinned_memory(true);
  return at::empty(tensor.sizes(), staging).copy_(tensor).to(options.device(), /*non_blocking=*/true);
}

void synchronize(at::Device device) {
  if (device.is_cpu()) return;
  require(RecordingScope::current() == nullptr, "a run that waits for the device cannot be recorded");
  const std::shared_lock lock(RecordingScope::mutex());
  c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(resolve_device(device).index());
}

void wait_quietly(const std::function<void()>& wait) noexcept {
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace rushlight
