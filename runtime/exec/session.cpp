#include "rushlight/session.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <unordered_map>

#include "runtime/exec/device_run.h"
#include "runtime/exec/results.h"
#include "runtime/exec/streams.h"
#include "runtime/exec/survey.h"
#include "runtime/exec/thread_settings.h"
#include "runtime/graph/prepare.h"
#include "runtime/graph/rewrite_driver.h"
#include "rushlight/memory.h"
#include "rushlight/plan.h"
#include "support/text.h"

namespace rushlight {
namespace {

Plan compile(Graph graph, const Target& target) {
  make_runnable(graph, target);
  const bool fast = target.plan == PlanKind::kFast;
  if (fast) optimize(graph, target);
  Plan plan(std::move(graph), target, fast);
  release_idle_memory();
  // A run may use another stream than the weights came by.
  if (!target.device.is_cpu()) current_stream(target.device).synchronize();
  return plan;
}

// A few integers from the host are likely sizes or a trip count, which are read there.
Value adapt_input(const Target& target, Value value) {
  constexpr int64_t kLongestShape = 8;
  if (target.precision == Precision::kFloat64) return move_to(target.device, widen_to_float64(value));
  if (value.is_tensor() && value.tensor().is_cpu()) {
    const bool may_be_sizes = !value.tensor().is_floating_point() && value.tensor().numel() <= kLongestShape;
    if (target.device.is_cpu() || may_be_sizes) return value;
  }
  return move_to(target.device, value);
}

// Callers of other runtimes give a scalar as a vector of one element, which is all that some languages can make.
Value as_declared(const Value& value, const Type& declared) {
  const bool is_boxed = declared.kind == Type::Kind::kTensor && declared.shape && declared.shape->empty() &&
                        value.element_type() != ElementType::kUndefined && value.shape() == at::IntArrayRef{1};
  if (!is_boxed) return with_proper_bools(value);
  return value.is_strings() ? Strings{{}, value.strings().items} : with_proper_bools(value.tensor().squeeze(0));
}

// A run in float64 also takes doubles where the model declares a narrower real type.
void check_input(const Value& value, const Type& declared, Precision precision) {
  const bool is_widened = precision == Precision::kFloat64 && value.element_type() == ElementType::kDouble &&
                          device_holds(declared.element) && is_real(dtype_of(declared.element));
  if (is_widened) {
    check_type(value, {.kind = declared.kind, .shape = declared.shape});
  } else {
    check_type(value, declared);
  }
}

}  // namespace

struct Session::State {
  Target target;
  int threads = 0;
  Model header;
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
    // Another stream than the one that the weights came by may still be reading them.
    try {
      synchronize(target.device);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a device that has failed runs nothing more.
    }
    plan.reset();
    overridable_plan.reset();
    release_idle_memory();
  }

  void load(Model model, const SessionOptions& options) {
    require(options.threads >= 0, "the number of threads cannot be negative");
    target = {options.registry, options.plan, resolve_device(options.device), options.precision,
              std::make_shared<std::set<std::string>>(options.keep_float32.begin(), options.keep_float32.end())};
    threads = options.threads;
    const ThreadSettings settings(target, threads, false);
    Model body{std::move(model.graph), std::move(model.functions), model.opsets};
    header = std::move(model);
    header.graph = {.name = body.graph.name};
    Graph graph = prepare(std::move(body), options.outputs);
    outputs = graph.outputs;
    split_inputs(graph);
    if (!optional_inputs.empty()) {
      overridable_graph = graph;
      // No run checks a default against its declaration, so rewrites must not rely on that shape.
      for (const ValueInfo& input : optional_inputs) overridable_graph.inputs.emplace_back(input).type.shape.reset();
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
const Model& Session::header() const { return state_->header; }
at::Device Session::device() const { return state_->target.device; }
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
  require(!options.record_gradients || state.target.plan == PlanKind::kPlain, "gradients need the plain plan");
  const ThreadSettings settings(state.target, state.threads, options.record_gradients);
  for (const std::string& name : options.given_away) input(name);
  if (lends_memory(options)) check_destinations(options.destinations, state.outputs);
  std::vector<Value> arguments;
  arguments.reserve(state.inputs.size() + state.outputs.size());  // The executor grows it into its frame.
  size_t used = 0;
  const auto bind = [&](const ValueInfo& info, const Value* fallback) {
    const auto found = feeds.find(info.name);
    if (found == feeds.end() && !fallback && info.type.kind != Type::Kind::kOptional) {
      for (const auto& [name, value] : feeds) input(name);  // A misspelt name is the likelier cause.
      fail("input '{}' ({}) is missing", info.name, describe(info.type));
    }
    if (found == feeds.end()) {
      arguments.push_back(fallback ? adapt_input(state.target, *fallback) : Value{});
      return;
    }
    ++used;
    in_context([&] { return text("input '{}'", info.name); },
               [&] {
                 Value given = as_declared(found->second, info.type);
                 check_input(given, info.type, state.target.precision);
                 if (lends_memory(options)) given = as_argument(info.name, std::move(given), feeds, options);
                 arguments.push_back(adapt_input(state.target, std::move(given)));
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
    const Plan& plan = state.plan_for(overrides);
    std::vector<Value> results = context.device.is_cpu() ? plan.run(std::move(arguments), context)
                                                         : run_on_device(plan, std::move(arguments), context);
    hand_over(results, state.outputs, options);
    return results;
  } catch (const std::exception& error) {
    throw Error(cause_of(error));
  }
}

}  // namespace rushlight
