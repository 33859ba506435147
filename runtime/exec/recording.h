#pragma once

#include <mutex>

#include "runtime/exec/device_run.h"
#include "rushlight/device_graph.h"

namespace rushlight {

/// A run of a plan as a graph of the device's kernels, for inputs that are laid out as the given ones are.
class Recording {
 public:
  /// With `fixes_host_inputs`, the values of the inputs on the host are part of the recording, and so may decide shapes
  /// and branches. Throws if the run cannot be recorded, or would take more than `most_bytes`.
  Recording(const Plan& plan, const Target& target, const std::vector<Value>& inputs, bool fixes_host_inputs,
            size_t most_bytes);

  /// Gives what `run_on_device` would. Any thread may call it, on the stream that the recording was made for.
  std::vector<Value> replay(const std::vector<Value>& inputs);
  size_t bytes() const { return bytes_; }

 private:
  std::unique_ptr<DeviceGraph> graph_;  // The tensors below lie in its memory, and must go first.
  std::vector<std::shared_ptr<const void>> kept_;
  std::vector<size_t> copied_;  // The positions of the inputs that each replay copies to `inputs_`.
  Tensors inputs_;
  QueuedRun run_;
  size_t bytes_ = 0;
  std::mutex mutex_;
};

}  // namespace rushlight
