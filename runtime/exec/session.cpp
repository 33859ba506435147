#include "rushlight/session.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <omp.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <unordered_map>

#include "runtime/exec/program.h"
#include "runtime/graph/prepare.h"
#include "runtime/graph/rewrite_driver.h"
#include "rushlight/memory.h"
#include "rushlight/schema.h"

namespace rushlight {
namespace {

// The calling thread's settings for the time of a load or a run. Nothing process-wide is touched.
class ThreadSettings {
 public:
  explicit ThreadSettings(int threads) {
    if (threads == 0) return;
    previous_threads_ = at::get_num_threads();
    if (previous_threads_ == threads) {
      previous_threads_ = 0;
    } else {
      omp_set_num_threads(threads);
    }
  }
  ThreadSettings(const ThreadSettings&) = delete;
  ThreadSettings& operator=(const ThreadSettings&) = delete;
  ~ThreadSettings() {
    if (previous_threads_ != 0) omp_set_num_threads(previous_threads_);
  }

 private:
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
  int previous_threads_ = 0;
};

void collect_unsupported(const Graph& graph, const Registry& registry, std::set<std::string>& found) {
  for (const Node& node : graph.nodes) {
    for (const Graph* subgraph : node.subgraphs()) collect_unsupported(*subgraph, registry, found);
    if (registry.find(node)) continue;
    const std::string domain = node.domain.empty() ? "ai.onnx" : node.domain;
    const int64_t newest = newest_opset(node.domain).value_or(INT64_MAX);
    found.insert(node.opset > newest ? text("opset {} of domain {} is newer than {}, the newest that rushlight knows",
                                            node.opset, domain, newest)
                                     : text("{} (domain {}, opset {})", node.op_type, domain, node.opset));
  }
}

Names unsupported_in(const Graph& graph, const Registry& registry) {
  std::set<std::string> found;
  collect_unsupported(graph, registry, found);
  return {found.begin(), found.end()};
}

void check_device(at::Device device) {
  if (!device.is_cuda()) return;
  require(at::hasCUDA(), "CUDA is not available: this libtorch was built without it, or finds no GPU");
  require(device.index() < static_cast<int>(at::getNumGPUs()), "there is no device {}", device.str());
}

Plan compile(Graph graph, const Target& target) {
  rewrite(graph, target, Stage::kRequired);
  if (const Names missing = unsupported_in(graph, *target.registry); !missing.empty()) {
    fail("the model needs operators that are not supported:\n  {}", join(missing, "\n  "));
  }
  const bool fast = target.plan == PlanKind::kFast;
  if (fast) optimize(graph, target);
  Plan plan(std::move(graph), target, fast);
  release_idle_memory();
  return plan;
}

// An output may be a weight, an input, a cached value or a view of another output.
void make_private(Value& value) {
  if (value.is_sequence()) {
    std::ranges::for_each(value.sequence_to_edit().items, make_private);
  } else if (value.is_map()) {
    Map map = value.map();
    make_private(map.keys);
    make_private(map.values);
    value = std::move(map);
  } else if (value.is_tensor() && !(value.tensor().is_contiguous() && is_unshared(value.tensor()))) {
    const Carrier carrier(Carry::kBits, {&value, 1});
    const Tensor source = carrier.encode(value);
    const Tensor copy =
        source.is_cpu() ? allocate(source.sizes(), source.scalar_type()) : at::empty(source.sizes(), source.options());
    value = carrier.decode(copy.copy_(source));
  }
}

}  // namespace

struct Session::State {
  Target target;
  int threads = 0;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> optional_inputs;
  std::vector<ValueInfo> outputs;
  std::vector<Value> defaults;
  // The main plan takes every default for a constant. A second one is compiled if a run overrides any.
  std::optional<Plan> plan;
  mutable Graph overridable_graph;
  mutable std::once_flag overridable_compiled;
  mutable std::optional<Plan> overridable_plan;

  ~State() {
    plan.reset();
    overridable_plan.reset();
    release_idle_memory();
  }

  void load(Model model, const SessionOptions& options) {
    require(options.threads >= 0, "the number of threads cannot be negative");
    check_device(options.device);
    target = {options.registry, options.plan, options.device, options.precision};
    threads = options.threads;
    const ThreadSettings settings(threads);
    Graph graph = prepare(std::move(model), options.outputs);
    outputs = graph.outputs;
    split_inputs(graph);
    if (!optional_inputs.empty()) {
      overridable_graph = graph;
      overridable_graph.inputs.insert(overridable_graph.inputs.end(), optional_inputs.begin(), optional_inputs.end());
    }
    plan = compile(std::move(graph), target);
  }

  void split_inputs(Graph& graph) {
    std::unordered_map<std::string_view, const Value*> initializers;
    for (const Constant& initializer : graph.initializers) initializers[initializer.name] = &initializer.value;
    for (const ValueInfo& input : graph.inputs) {
      const auto found = initializers.find(input.name);
      (found == initializers.end() ? inputs : optional_inputs).push_back(input);
      if (found != initializers.end()) defaults.push_back(*found->second);
    }
    graph.inputs = inputs;
  }

  const Plan& plan_for(bool overrides) const {
    if (overrides) std::call_once(overridable_compiled, [&] { overridable_plan = compile(overridable_graph, target); });
    return *(overrides ? overridable_plan : plan);
  }
};

Session::Session(Model model, const SessionOptions& options) {
  auto state = std::make_shared<State>();
  try {
    state->load(std::move(model), options);
  } catch (const std::exception& error) {
    throw Error(cause_of(error));
  }
  state_ = std::move(state);
}

Session::Session(const std::filesystem::path& path, const SessionOptions& options)
    : Session(Model::load(path), options) {}

const std::vector<ValueInfo>& Session::inputs() const { return state_->inputs; }
const std::vector<ValueInfo>& Session::optional_inputs() const { return state_->optional_inputs; }
const std::vector<ValueInfo>& Session::outputs() const { return state_->outputs; }
std::vector<const Node*> Session::nodes() const { return state_->plan_for(false).nodes(); }

const ValueInfo& Session::input(std::string_view name) const {
  for (const auto* list : {&inputs(), &optional_inputs()}) {
    if (const auto found = std::ranges::find(*list, name, &ValueInfo::name); found != list->end()) return *found;
  }
  const auto quote = [](const ValueInfo& info) { return "'" + info.name + "'"; };
  fail("the model has no input '{}'; it takes {}", name, inputs().empty() ? "none" : join(inputs(), ", ", quote));
}

std::vector<Value> Session::run(const Feeds& feeds, const RunOptions& options) const {
  const State& state = *state_;
  const ThreadSettings settings(state.threads);
  std::vector<Value> arguments;
  size_t used = 0;
  const auto bind = [&](const ValueInfo& info, const Value* fallback) {
    const auto found = feeds.find(info.name);
    if (found == feeds.end() && !fallback && info.type.kind != Type::Kind::kOptional) {
      for (const auto& [name, value] : feeds) input(name);  // A misspelt name is the likelier cause.
      fail("input '{}' ({}) is missing", info.name, describe(info.type));
    }
    if (found == feeds.end()) {
      arguments.push_back(fallback ? adapt_to(state.target, *fallback) : Value{});
      return;
    }
    ++used;
    in_context([&] { return text("input '{}'", info.name); },
               [&] {
                 check_type(found->second, info.type);
                 arguments.push_back(adapt_to(state.target, found->second));
               });
  };
  for (const ValueInfo& info : state.inputs) bind(info, nullptr);
  const bool overrides = used < feeds.size();
  if (overrides) {
    for (const auto& [name, value] : feeds) input(name);
    for (size_t i = 0; i < state.defaults.size(); ++i) bind(state.optional_inputs[i], &state.defaults[i]);
  }

  Context context;
  context.device = state.target.device;
  context.precision = state.target.precision;
  context.observer = options.observer;
  context.stop = options.stop;
  try {
    std::vector<Value> results = state.plan_for(overrides).run(std::move(arguments), context);
    std::ranges::for_each(results, make_private);
    return results;
  } catch (const std::exception& error) {
    throw Error(cause_of(error));
  }
}

Names unsupported_operators(const Model& model, const Registry& registry) {
  return unsupported_in(inline_functions(model), registry);
}

}  // namespace rushlight
