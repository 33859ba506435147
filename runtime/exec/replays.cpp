#include "runtime/exec/replays.h"

#include <absl/types/span.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "runtime/exec/streams.h"

namespace rushlight {
namespace {

// A capture costs several ordinary runs, so a kind of run must first show that it recurs, and soon. The lengths of a
// decoder's cache recur too, but only with the next text.
constexpr int64_t kRunsBeforeCapture = 3;
constexpr int64_t kRecentRuns = 32;
// A recording makes room only after so many runs without it, so that a cycle of shapes does not capture for ever.
constexpr int64_t kIdleRuns = 4096;

// The most for one recording. None is begun once they hold as much together, so they stay below twice that.
size_t most_bytes(at::Device device) {
  constexpr size_t kShareOfDevice = 32;
  return graph_support(device.type()).total_bytes() / kShareOfDevice;
}

bool is_on_host(const Value& value) { return value.is_tensor() && value.tensor().is_cpu(); }
bool can_be_recorded(const Value& input) { return input.is_none() || device_holds(input.element_type()); }

ShapeKey layout_key(const std::vector<Value>& inputs, at::Device device) {
  ShapeKey key;
  key.add(current_stream(device).id());
  for (const Value& input : inputs) {
    key.add(input);
    key.add(int64_t{is_on_host(input)});
    if (input.is_tensor()) key.add(input.tensor().strides());
  }
  return key;
}

// A session leaves only a few integers on the host.
void add_host_values(ShapeKey& key, const std::vector<Value>& inputs) {
  for (const Value& input : inputs) {
    if (is_on_host(input)) key.add(to_ints(input.tensor()));
  }
}

}  // namespace

size_t Replays::Hash::operator()(const ShapeKey& key) const { return absl::HashOf(absl::MakeConstSpan(key.numbers())); }

void Replays::forget_idle_kinds() {
  absl::erase_if(kinds_, [&](const auto& entry) {
    const Kind& kind = entry.second;
    const bool is_idle = runs_ - kind.last_run > (kind.state == Kind::State::kCounting ? kRecentRuns : kIdleRuns);
    if (is_idle && kind.recording) recorded_bytes_ -= kind.recording->bytes();
    return is_idle;
  });
}

Replays::Decision Replays::decide(const std::vector<Value>& inputs, at::Device device, bool may_capture) {
  if (!graph_support(device.type()).make_graph || !std::ranges::all_of(inputs, can_be_recorded)) return {};
  ShapeKey key = layout_key(inputs, device);
  const std::scoped_lock lock(mutex_);
  if (may_capture && ++runs_ % kRecentRuns == 0) forget_idle_kinds();
  const auto visit = [&]() -> Kind* {
    const auto found = may_capture ? kinds_.try_emplace(key).first : kinds_.find(key);
    if (found == kinds_.end()) return nullptr;
    found->second.last_run = runs_;
    return &found->second;
  };
  Kind* kind = visit();
  const bool fixes_host_inputs = kind && kind->state == Kind::State::kNeedsHostValues;
  if (fixes_host_inputs) {
    add_host_values(key, inputs);
    kind = visit();
  }
  if (!kind) return {};
  const bool is_due = may_capture && kind->state == Kind::State::kCounting && ++kind->runs >= kRunsBeforeCapture &&
                      recorded_bytes_ <= most_bytes(device);
  if (!is_due) return {kind->recording};
  kind->state = Kind::State::kSettled;  // No other thread is to capture it too.
  return {nullptr, std::move(key), fixes_host_inputs};
}

std::vector<Value> Replays::run(const Plan& plan, const Target& target, std::vector<Value> inputs, Context& context,
                                bool may_capture) {
  const Decision decision = decide(inputs, target.device, may_capture);
  if (decision.recording) {
    context.check_cancelled();
    return decision.recording->replay(inputs);
  }
  if (!decision.to_record) return run_on_device(plan, std::move(inputs), context);

  // The ordinary run comes first. It lets libtorch prepare on this thread what cannot be done during a capture.
  Kind outcome;
  const auto note_outcome = c10::make_scope_exit([&] {
    const std::scoped_lock lock(mutex_);
    Kind& kind = kinds_[*decision.to_record];
    if (kind.recording) return;
    if (outcome.recording) recorded_bytes_ += outcome.recording->bytes();
    kind = std::move(outcome);
    kind.last_run = runs_;
  });
  std::vector<Value> results = run_on_device(plan, inputs, context);
  outcome.state = Kind::State::kSettled;
  try {
    outcome.recording =
        std::make_shared<Recording>(plan, target, inputs, decision.fixes_host_inputs, most_bytes(target.device));
  } catch (const std::exception&) {
    // Integers from the host are first taken for data, as tokens are. If the run reads them, they are sizes or counts.
    if (!decision.fixes_host_inputs && std::ranges::any_of(inputs, is_on_host))
      outcome.state = Kind::State::kNeedsHostValues;
  }
  return results;
}

}  // namespace rushlight
