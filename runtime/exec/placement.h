#pragma once

#include "rushlight/device.h"
#include "rushlight/registry.h"

namespace rushlight {

/// Whether a node must run on the host, given the type of its input `index`.
bool needs_host(Placement placement, size_t index, ElementType type);

/// Wraps the kernel of a node so that it runs on the device or on the host, with all inputs in that place.
/// `constants` has the inputs that are known at load, and none for the others.
Kernel with_placement(Kernel kernel, const Node& node, Placement placement, at::Device device,
                      const std::vector<Value>& constants);

}  // namespace rushlight
