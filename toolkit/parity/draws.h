// What can be said about the values of a random operator.
#pragma once

#include "toolkit/parity/track.h"

namespace rushlight::parity {

/// Why `given`, which has the right shape and type, cannot have been drawn by the node. Nothing if it can.
std::optional<std::string> find_implausibility(const Node& node, const Tracks& inputs, size_t output,
                                               const Tensor& given);

}  // namespace rushlight::parity
