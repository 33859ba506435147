// Keeps what the host program has chosen for a thread from reaching a run.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/exec/precision.h"

namespace rushlight {

/// How many threads work for the calling one, and how long they spin when there is nothing to do.
class TeamSettings {
 public:
  /// 0 threads means libtorch's number, or fewer if the process's container allows fewer.
  explicit TeamSettings(int threads);
  TeamSettings(const TeamSettings&) = delete;
  TeamSettings& operator=(const TeamSettings&) = delete;
  ~TeamSettings();

 private:
  // Each is the earlier value, if it was changed.
  std::optional<int> threads_;
  std::optional<int> mkl_threads_;
  std::optional<int> spin_milliseconds_;
  bool was_dynamic_;
};

/// Rounding to nearest, with subnormal numbers. OpenMP's workers follow the thread that starts them.
class FloatingPointSettings {
 public:
  FloatingPointSettings();
  FloatingPointSettings(const FloatingPointSettings&) = delete;
  FloatingPointSettings& operator=(const FloatingPointSettings&) = delete;
  ~FloatingPointSettings();

 private:
  std::optional<unsigned> control_;
};

/// The calling thread's settings for the time of a load or a run.
class ThreadSettings {
 public:
  ThreadSettings(const Target& target, int threads, bool record_gradients);

 private:
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  std::optional<at::AutoDispatchBelowADInplaceOrView> no_autograd_;
  c10::OptionalDeviceGuard current_device_;
  std::optional<Tf32Choice> tf32_;
  TeamSettings team_;
  FloatingPointSettings floating_point_;
};

}  // namespace rushlight
