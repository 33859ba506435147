#include "runtime/exec/replay.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "runtime/exec/streams.h"

namespace rushlight {
namespace {

// Recording costs about as much as two runs, so it waits until a set of shapes has come this often.
constexpr int kRunThatRecords = 3;
// The recordings of a plan take at most the device's memory divided by this.
constexpr size_t kMemoryDivisor = 8;

thread_local RecordingScope* current_scope = nullptr;

bool fits_on_device(const Value& value) { return value.is_tensor() && device_holds(value.element_type()); }

Tensors dense_like(const Tensors& tensors) {
  Tensors result;
  for (const Tensor& tensor : tensors) result.push_back(at::empty(tensor.sizes(), tensor.options()));
  return result;
}

// One kernel copies all tensors of a type. A decoding step has dozens.
void copy_all(const Tensors& targets, const Tensors& sources) {
  std::map<at::ScalarType, std::pair<Tensors, Tensors>> by_type;
  for (size_t i = 0; i < targets.size(); ++i) {
    auto& [to, from] = by_type[targets[i].scalar_type()];
    to.push_back(targets[i]);
    from.push_back(sources[i].contiguous());
  }
  for (const auto& [type, lists] : by_type) at::_foreach_copy_(lists.first, lists.second);
}

Tensors copies_of(const Tensors& tensors) {
  Tensors copies = dense_like(tensors);
  copy_all(copies, tensors);
  return copies;
}

}  // namespace

RecordingScope::RecordingScope(c10::Stream callers_stream, std::vector<std::shared_ptr<const void>>& kept)
    : callers_stream_(callers_stream), kept_(kept) {
  current_scope = this;
}
RecordingScope::~RecordingScope() { current_scope = nullptr; }

RecordingScope* RecordingScope::current() { return current_scope; }

std::shared_mutex& RecordingScope::mutex() {
  static std::shared_mutex mutex;
  return mutex;
}

Tensor RecordingScope::constant(const Tensor& tensor, const at::TensorOptions& options) {
  const c10::StreamGuard unrecorded(callers_stream_);
  const auto copy = std::make_shared<const Tensor>(tensor.to(options));
  keep(copy);
  return *copy;
}

// A recording, with the tensors at the addresses that it reads its inputs from and leaves its outputs at.
class Replays::Replay {
 public:
  // Throws if the run cannot be recorded.
  Replay(const Replays& owner, Tensors inputs, Context& context)
      : total_bytes_(owner.bytes_), inputs_(std::move(inputs)), finished_(context.device.type()) {
    const c10::Stream stream = current_stream(context.device);
    const std::scoped_lock lock(RecordingScope::mutex());
    recording_ = owner.accelerator_.record(context.device, [&] {
      const RecordingScope scope(stream, kept_);
      const DeviceResults results = run_on_device(owner.plan_, {inputs_.begin(), inputs_.end()}, context);
      for (const Value& value : results.values) {
        require(fits_on_device(value), "an output is not a tensor on the device");
        outputs_.push_back(value.tensor().contiguous());
      }
      checks_ = results.checks;
    });
    finished_.record(stream);
    bytes_ = recording_->bytes();
    for (const Tensor& input : inputs_) bytes_ += input.nbytes();
    total_bytes_ += bytes_;
  }
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() {
    total_bytes_ -= bytes_;
    wait_quietly([&] { finished_.synchronize(); });
    outputs_.clear();
    checks_ = {};
    const std::shared_lock lock(RecordingScope::mutex());  // Freeing its memory waits for the device.
    recording_.reset();
  }

  // One thread at a time may call it. The replay before may still be running, on another stream.
  DeviceResults run(const Tensors& inputs, at::Device device) {
    const c10::Stream stream = current_stream(device);
    finished_.block(stream);
    copy_all(inputs_, inputs);
    recording_->replay();
    const Tensors outputs = copies_of(outputs_);
    const Tensor failures = checks_.failed.defined() ? checks_.failed.clone() : Tensor{};
    finished_.record(stream);
    return {{outputs.begin(), outputs.end()}, {failures, checks_.messages}};
  }

 private:
  std::atomic<size_t>& total_bytes_;
  size_t bytes_ = 0;
  std::vector<std::shared_ptr<const void>> kept_;
  std::unique_ptr<Recording> recording_;
  Tensors inputs_;
  Tensors outputs_;
  CheckResults checks_;
  c10::Event finished_;
};

// What is known of one set of shapes.
struct Replays::Entry {
  std::mutex mutex;
  int runs = 0;
  bool was_tried = false;
  std::unique_ptr<Replay> replay;
};

Replays::Replays(Plan plan, const Accelerator& accelerator, at::Device device)
    : plan_(std::move(plan)), accelerator_(accelerator), budget_(accelerator.memory_size(device) / kMemoryDivisor) {}

std::optional<DeviceResults> Replays::run(const std::vector<Value>& inputs, Context& context) const {
  if (!std::ranges::all_of(inputs, fits_on_device)) return std::nullopt;
  ShapeKey key;
  for (const Value& input : inputs) key.add(input);
  const std::shared_ptr<Entry> entry = *entries_.get(key, [] { return std::make_shared<Entry>(); });
  const std::scoped_lock lock(entry->mutex);
  entry->runs = std::min(entry->runs + 1, kRunThatRecords);
  if (!entry->replay && (entry->was_tried || entry->runs < kRunThatRecords || bytes_ >= budget_)) return std::nullopt;

  context.check_cancelled();
  // An integer that stayed on the host would become a constant of the recording.
  Tensors on_device;
  for (const Value& input : inputs) on_device.push_back(upload(input.tensor(), context.device));
  if (entry->replay) return entry->replay->run(on_device, context.device);

  // This run also lets the libraries make what they keep for each thread and shape, which they cannot while recording.
  DeviceResults results = run_on_device(plan_, {on_device.begin(), on_device.end()}, context);
  entry->was_tried = true;
  try {
    entry->replay = std::make_unique<Replay>(*this, copies_of(on_device), context);
    if (bytes_ > budget_) entry->replay.reset();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): these shapes go on running in the ordinary way.
  }
  return results;
}

}  // namespace rushlight
