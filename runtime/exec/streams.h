// Finding a device, and waiting for it.
#pragma once

#include <c10/core/Stream.h>

#include "rushlight/device.h"

namespace rushlight {

/// Throws unless the device exists. Gives it with its index filled in.
at::Device resolve_device(at::Device device);

/// Where this thread's work for an accelerator is queued.
c10::Stream current_stream(at::Device device);

}  // namespace rushlight
