// A run on an accelerator, whose checks are read together after the last node.
#pragma once

#include "rushlight/plan.h"

namespace rushlight {

/// A run that the device has been given, and may not have done yet.
struct QueuedRun {
  std::vector<Value> outputs;  ///< On the device, as far as that holds them.
  Tensor failures;             ///< A flag for each message. It is undefined if `fail_later_if` was never called.
  Names messages;
};

QueuedRun queue_on_device(const Plan& plan, std::vector<Value> inputs, Context& context);
/// Waits for the device, and throws the first message whose flag is set.
void report_failures(const Tensor& failures, const Names& messages);
/// Both of these. It waits only if there are flags to read.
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
