#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "rushlight/registry.h"

namespace RUSHLIGHT_API rushlight {

struct SessionOptions {
  PlanKind plan = PlanKind::kFast;
  at::Device device = at::kCPU;
  Precision precision = Precision::kModel;
  /// 0 takes libtorch's number, or fewer if the process's container allows fewer.
  int threads = 0;
  /// Any values of the main graph, to return instead of its outputs.
  Names outputs;
  /// Under Precision::kFloat16: the nodes that stay in float32, by name or else by first output.
  Names keep_float32;
  /// It must outlive the session.
  const Registry* registry = &standard_registry();
};

using Feeds = std::map<std::string, Value, std::less<>>;

struct RunOptions {
  Observer* observer = nullptr;
  /// Once a stop is requested, the run ends with an Error at the next node or iteration.
  std::stop_token stop;
  /// Lets autograd record the run, so that gradients reach the inputs. It needs the plain plan.
  bool record_gradients = false;
  /// Inputs whose memory the run may write to, and its results may keep. A result that extends such an input, as a
  /// decoder's cache does, gets room to grow in place in later runs, and so need not be contiguous.
  Names given_away;
  /// Tensors of the caller's that receive the outputs of these names. An input in the same memory is given away.
  Feeds destinations;
};

/// A model that is ready to run. `run` may be called from many threads at once.
class Session {
 public:
  /// Move the model in if you no longer need it: its weights are then freed as they are packed.
  explicit Session(Model model, const SessionOptions& options = {});
  explicit Session(const std::filesystem::path& path, const SessionOptions& options = {});

  /// The inputs that must be fed.
  const std::vector<ValueInfo>& inputs() const;
  /// The inputs that have an initializer as their default.
  const std::vector<ValueInfo>& optional_inputs() const;
  const std::vector<ValueInfo>& outputs() const;
  /// Of either kind. Throws, naming the inputs that there are, if none has this name.
  const ValueInfo& input(std::string_view name) const;
  /// The model without its nodes and weights: its producer, opsets and metadata.
  const Model& header() const;
  /// With the index of the device filled in.
  at::Device device() const;
  /// The nodes that run, after rewrites.
  std::vector<const Node*> nodes() const;

  /// The results are in the order of `outputs()`. They are contiguous, on the session's device if that holds their
  /// type, and share no memory with anything else, unless the options give an input away or name a destination.
  std::vector<Value> run(const Feeds& feeds, const RunOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// A line for each operator of the model that cannot run, with its domain and opset.
Names unsupported_operators(const Model& model, const Registry& registry = standard_registry());
/// A line for each node that is known to run on the host in a session on an accelerator, shape arithmetic aside.
Names host_nodes(const Model& model, const Registry& registry = standard_registry());

}  // namespace RUSHLIGHT_API rushlight
