#include "runtime/exec/recording.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "runtime/exec/capture.h"
#include "runtime/exec/streams.h"

namespace rushlight {
namespace {

// A loop is unrolled. Beyond this many nodes, making the graph would stall the caller for seconds.
constexpr int64_t kMostNodes = 20'000;

// Ends a capture that could not stand for later runs, or that is growing too large.
class Eligibility final : public Observer {
 public:
  Eligibility(const Registry& registry, size_t most_bytes) : registry_(registry), most_bytes_(most_bytes) {}

  void before(const Node& node, const Call& /*call*/) override {
    // A user's operator may do anything on the host. Control flow is as repeatable as the nodes in it.
    const Operator& op = *registry_.find(node);
    const bool is_random = op.dependence == Dependence::kUnknown && op.placement != Placement::kAnywhere;
    require(op.is_built_in && !is_random, "it may do something else in each run");
    require(++nodes_ <= kMostNodes, "the run is too long");
  }

  void after(const Node& /*node*/, const Call& call) override {
    for (size_t i = 0; i < call.output_count(); ++i)
      require(!call.output(i).is_tensor() || call.output(i).tensor().nbytes() <= most_bytes_, "a value is too large");
  }

 private:
  const Registry& registry_;
  size_t most_bytes_;
  int64_t nodes_ = 0;
};

// A decoder has dozens of inputs and outputs. libtorch copies a list with one kernel, if all of it has one type.
void copy_all(const Tensors& destinations, const Tensors& sources) {
  std::map<at::ScalarType, std::pair<Tensors, Tensors>> by_type;
  for (size_t i = 0; i < sources.size(); ++i) {
    auto& [to, from] = by_type[sources[i].scalar_type()];
    to.push_back(destinations[i]);
    from.push_back(upload(sources[i], destinations[i].device()));
  }
  for (const auto& [to, from] : std::views::values(by_type)) {
    if (to.size() == 1) {
      to[0].copy_(from[0]);
    } else {
      at::_foreach_copy_(to, from);
    }
  }
}

}  // namespace

Recording::Recording(const Plan& plan, const Target& target, const std::vector<Value>& inputs, bool fixes_host_inputs,
                     size_t most_bytes) {
  std::vector<Value> arguments = inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].is_none() || (fixes_host_inputs && inputs[i].tensor().is_cpu())) continue;
    bytes_ += inputs[i].tensor().nbytes();
    require(bytes_ <= most_bytes, "the inputs are too large");
    copied_.push_back(i);
    const c10::InferenceMode writable_anywhere(false);
    arguments[i] = inputs_.emplace_back(at::empty_like(inputs[i].tensor(), at::TensorOptions(target.device)));
  }

  // The caller's own would run a host's code in the middle of the capture.
  const Interruption never([] { return false; });
  Eligibility eligibility(*target.registry, most_bytes);
  Context context;
  context.device = target.device;
  context.precision = target.precision;
  context.observer = &eligibility;

  graph_ = graph_support(target.device.type()).make_graph();
  const Capture capture{*graph_, current_stream(target.device), kept_};
  const std::scoped_lock lock(capture_mutex());
  graph_->capture([&] {
    const Override capturing(current_capture, &capture);
    QueuedRun run = queue_on_device(plan, std::move(arguments), context);
    for (Value& output : run.outputs) {
      require(output.is_tensor() && !output.tensor().is_cpu(), "an output is not a tensor on the device");
      output = output.tensor().contiguous();
    }
    run_ = std::move(run);
  });
  bytes_ += graph_->reserved_bytes();
  require(bytes_ <= most_bytes, "the run takes too much memory");
}

std::vector<Value> Recording::replay(const std::vector<Value>& inputs) {
  Tensors given;
  for (const size_t position : copied_) given.push_back(inputs[position].tensor());
  Tensors recorded;
  Tensors results;
  for (const Value& output : run_.outputs) recorded.push_back(output.tensor());
  if (run_.failures.defined()) recorded.push_back(run_.failures);
  {
    // Threads may share a stream, and nothing of another replay may come between these steps.
    const std::scoped_lock lock(mutex_);
    copy_all(inputs_, given);
    graph_->replay();
    for (const Tensor& tensor : recorded) results.push_back(at::empty(tensor.sizes(), tensor.options()));
    copy_all(results, recorded);
  }
  if (run_.failures.defined()) report_failures(results.back(), run_.messages);
  return {results.begin(), results.begin() + std::ssize(run_.outputs)};
}

}  // namespace rushlight
