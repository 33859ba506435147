// What a kind of device supplies, so that a session can record a run on it and repeat that at one call.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

/// Recorded work for the stream that is current when it is made. On CUDA it is a CUDA graph.
class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;

  /// Records what `work` queues, and runs none of it. The memory that it allocates stays reserved for the graph.
  /// Throws if `work` throws or waits for the device, and leaves the device usable.
  virtual void capture(c10::function_ref<void()> work) = 0;
  /// Called during a capture, it keeps `work` out of the graph: that joins the stream now.
  virtual void bypass(c10::function_ref<void()> work) = 0;
  /// Queues the recorded work.
  virtual void replay() = 0;
  virtual size_t reserved_bytes() const = 0;
};

struct GraphSupport {
  std::function<std::unique_ptr<DeviceGraph>()> make_graph;
  /// All the memory of the current device.
  std::function<size_t()> total_bytes;
};

/// That of CUDA is built in, if libtorch has CUDA. Set that of another kind of device before any session uses it.
GraphSupport& graph_support(c10::DeviceType type);

}  // namespace RUSHLIGHT_API rushlight
