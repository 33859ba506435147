#include "runtime/exec/device_run.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <unordered_map>

#include "rushlight/device.h"
#include "support/text.h"

namespace rushlight {
namespace {

// One flag for each message, however often a loop repeats its check.
class Checks {
 public:
  void add(const Tensor& failed, const std::string& message) {
    const Tensor any = failed.any();
    const auto [entry, is_new] = positions_.emplace(message, flags_.size());
    if (is_new) {
      flags_.push_back(any);
      messages_.push_back(message);
    } else {
      flags_[entry->second] = flags_[entry->second] | any;
    }
  }
  // Waits for the device, and throws for the first check that failed.
  void settle() const {
    if (flags_.empty()) return;
    const Ints failed = to_ints(at::stack(flags_).cpu());
    for (size_t i = 0; i < failed.size(); ++i) require(failed[i] == 0, "{}", messages_[i]);
  }

 private:
  std::unordered_map<std::string, size_t> positions_;
  Tensors flags_;
  Names messages_;
};

thread_local Checks* current_checks = nullptr;

}  // namespace

thread_local const std::string* running_node = nullptr;

std::vector<Value> run_on_device(const Plan& plan, std::vector<Value> inputs, Context& context) {
  Checks checks;
  const Override collecting(current_checks, &checks);
  std::vector<Value> values = plan.run(std::move(inputs), context);
  for (Value& value : values) value = move_to(context.device, value);
  checks.settle();
  return values;
}

void fail_later_if(const Tensor& failed, std::string_view cause) {
  if (current_checks && running_node && !failed.is_cpu()) {
    current_checks->add(failed, text("{}: {}", *running_node, cause));
  } else {
    require(!failed.any().item<bool>(), "{}", cause);
  }
}

}  // namespace rushlight
