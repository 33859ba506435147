// Runs whose shapes repeat, recorded once and then queued on the device as a whole. On CUDA these are CUDA graphs.
#pragma once

#include <atomic>
#include <shared_mutex>

#include "runtime/exec/accelerator.h"
#include "runtime/exec/device_run.h"
#include "rushlight/shape_cache.h"

namespace rushlight {

/// Exists on a thread while that records a run.
class RecordingScope {
 public:
  RecordingScope(c10::Stream callers_stream, std::vector<std::shared_ptr<const void>>& kept);
  RecordingScope(const RecordingScope&) = delete;
  RecordingScope& operator=(const RecordingScope&) = delete;
  ~RecordingScope();

  /// Null if this thread is not recording.
  static RecordingScope* current();
  /// Held by a thread that records. Waiting for a whole device meanwhile would fail, so that takes a share of it.
  static std::shared_mutex& mutex();

  /// Keeps the owner of memory that the recorded kernels read for as long as the recording lasts.
  void keep(std::shared_ptr<const void> owner) { kept_.push_back(std::move(owner)); }
  /// A copy of a host tensor that is made now, and not in each replay. Nothing may write to it.
  Tensor constant(const Tensor& tensor, const at::TensorOptions& options);
  c10::Stream callers_stream() const { return callers_stream_; }

 private:
  c10::Stream callers_stream_;
  std::vector<std::shared_ptr<const void>>& kept_;
};

/// The recordings of one plan. Many threads may use it at once.
class Replays {
 public:
  Replays(Plan plan, const Accelerator& accelerator, at::Device device);

  /// Nothing if the plan must run in the ordinary way.
  std::optional<DeviceResults> run(const std::vector<Value>& inputs, Context& context) const;

 private:
  class Replay;
  struct Entry;

  Plan plan_;
  const Accelerator& accelerator_;
  size_t budget_;
  mutable std::atomic<size_t> bytes_ = 0;
  ShapeCache<std::shared_ptr<Entry>> entries_;
};

}  // namespace rushlight
