// A run on an accelerator, whose checks are read together after the last node.
#pragma once

#include "rushlight/plan.h"

namespace rushlight {

/// Queues the plan's work, and waits for it only if `fail_later_if` was called. The results are on the context's
/// device, as far as that holds them.
std::vector<Value> run_on_device(const Plan& plan, std::vector<Value> inputs, Context& context);

/// The label of the node that is running on this thread, for the messages of its checks.
extern thread_local const std::string* running_node;

/// Gives a variable another value for the rest of a scope.
template <class T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = previous_; }

 private:
  T& variable_;
  T previous_;
};

}  // namespace rushlight
