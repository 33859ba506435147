// What a kind of device offers beyond libtorch's device-neutral interface.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

/// Work for a device that can be queued again as a whole. It reads and writes the addresses that it did when it was
/// recorded, and owns the memory that was allocated meanwhile.
class Recording {
 public:
  virtual ~Recording() = default;
  /// Queues the work on the current stream.
  virtual void replay() const = 0;
  virtual size_t bytes() const = 0;
};

class Accelerator {
 public:
  virtual ~Accelerator() = default;
  /// Calls `work` on a stream of its own, where kernels are noted and not run. Throws if `work` waits for that stream.
  virtual std::unique_ptr<Recording> record(at::Device device, const std::function<void()>& work) const = 0;
  /// Whether anyone is recording the current stream.
  virtual bool is_recording(at::Device device) const = 0;
  virtual size_t memory_size(at::Device device) const = 0;
};

/// Null for a device that offers nothing more. CUDA's is in a module of its own, which is loaded on the first call.
const Accelerator* accelerator_of(at::Device device);
/// Gives libtorch's PrivateUse1 device one.
void set_private_accelerator(const Accelerator* accelerator);

}  // namespace RUSHLIGHT_API rushlight

/// What the CUDA module defines.
extern "C" RUSHLIGHT_API const rushlight::Accelerator* rushlight_cuda_accelerator();
