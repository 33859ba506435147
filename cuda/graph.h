#pragma once

#include "runtime/exec/accelerator.h"

namespace rushlight::cuda {

/// `Accelerator::record`, as a CUDA graph.
std::unique_ptr<Recording> capture_graph(c10::DeviceIndex device, const std::function<void()>& work);

}  // namespace rushlight::cuda
