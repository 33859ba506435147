#pragma once

#include "rushlight/device_graph.h"

namespace rushlight {

GraphSupport cuda_graph_support();

}  // namespace rushlight
