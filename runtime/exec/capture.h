// What the rest of the runtime must know while a run is captured into a DeviceGraph, and so computes nothing.
#pragma once

#include <c10/core/Stream.h>

#include <shared_mutex>
#include <vector>

#include "rushlight/device_graph.h"

namespace rushlight {

struct Capture {
  DeviceGraph& graph;
  /// Where the graph is going to be replayed.
  c10::Stream stream;
  /// What the graph reads, and nothing else would keep alive.
  std::vector<std::shared_ptr<const void>>& kept;
};

/// Null unless this thread is capturing.
extern thread_local const Capture* current_capture;

/// CUDA forbids waiting for a whole device during a capture on any thread. A capture holds this alone.
std::shared_mutex& capture_mutex();

}  // namespace rushlight
