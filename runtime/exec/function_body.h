#pragma once

#include "rushlight/registry.h"

namespace rushlight {

/// Runs a standard operator by the function body in its schema.
Kernel function_body_kernel(const Node& node, const Target& target);

}  // namespace rushlight
