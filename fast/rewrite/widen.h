#pragma once

#include "fast/rewrite/rules.h"

namespace rushlight::fast {

/// Whether the node computes on half-precision values, and the stage kWiden is going to give it floats.
bool will_be_widened(const Node& node, const GraphView& graph);

}  // namespace rushlight::fast
