// Finding a device, and waiting for it.
#pragma once

#include <c10/core/Stream.h>

#include <functional>

#include "rushlight/device.h"

namespace rushlight {

/// Throws unless the device exists. Gives it with its index filled in.
at::Device resolve_device(at::Device device);

/// Where this thread's work for an accelerator is queued.
c10::Stream current_stream(at::Device device);

/// For a destructor that must not free what a device still reads. If the wait fails, the device runs nothing more.
void wait_quietly(const std::function<void()>& wait) noexcept;

}  // namespace rushlight
