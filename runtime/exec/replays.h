// Which runs of a plan on an accelerator are recorded, and for how long.
#pragma once

#include <absl/container/node_hash_map.h>

#include "runtime/exec/recording.h"
#include "rushlight/shape_cache.h"

namespace rushlight {

class Replays {
 public:
  /// Gives what `run_on_device` would, from a recording if there is one. All calls must be for one plan.
  std::vector<Value> run(const Plan& plan, const Target& target, std::vector<Value> inputs, Context& context,
                         bool may_capture);

 private:
  /// The runs that have one key.
  struct Kind {
    enum class State : uint8_t {
      kCounting,
      kNeedsHostValues,  ///< Its runs go by a longer key, which has the values of the inputs on the host.
      kSettled,          ///< It has a recording, or none can be made.
    };
    State state = State::kCounting;
    int64_t runs = 0;
    int64_t last_run = 0;
    std::shared_ptr<Recording> recording;
  };
  struct Hash {
    size_t operator()(const ShapeKey& key) const;
  };
  /// What a run is to do.
  struct Decision {
    std::shared_ptr<Recording> recording;
    std::optional<ShapeKey> to_record;
    bool fixes_host_inputs = false;
  };

  Decision decide(const std::vector<Value>& inputs, at::Device device, bool may_capture);
  void forget_idle_kinds();

  std::mutex mutex_;
  absl::node_hash_map<ShapeKey, Kind, Hash> kinds_;
  int64_t runs_ = 0;
  size_t recorded_bytes_ = 0;
};

}  // namespace rushlight
