// Getting evidence from each kind of suspect.
#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <deque>

#include "rushlight/device.h"
#include "rushlight/plan.h"
#include "rushlight/value_files.h"
#include "support/text.h"
#include "toolkit/parity/appeal.h"

namespace rushlight::parity {
namespace {

// How often a search may run the suspect.
constexpr int kMostTrials = 48;

// As many of the items as a search by halves finds that `allows` accepts together. It accepts none, and not all.
Names largest_allowed(const Names& items, const std::function<bool(const Names&)>& allows) {
  Names taken;
  std::deque<std::span<const std::string>> refused{items};
  for (int trials = 0; !refused.empty() && trials < kMostTrials; refused.pop_front()) {
    const auto whole = refused.front();
    if (whole.size() < 2) continue;
    for (const auto half : {whole.first(whole.size() / 2), whole.subspan(whole.size() / 2)}) {
      Names tried = taken;
      tried.insert(tried.end(), half.begin(), half.end());
      ++trials;
      if (allows(tried)) {
        taken = std::move(tried);
      } else {
        refused.push_back(half);
      }
    }
  }
  return taken;
}

// Sees each value that the model itself names, as opposed to those inside a kernel.
class ValueObserver final : public Observer {
 public:
  using Take = std::function<void(const Node&, const std::string& name, const Value&, bool is_inner)>;
  explicit ValueObserver(Take take) : take_(std::move(take)) {}

  void after(const Node& node, const Call& call) override {
    std::string suffix;
    for (const Context::Scope& scope : call.context().scopes) {
      const Node& owner = *scope.owner;
      if (!owner.is("If") && !owner.is("Loop") && (!owner.is("Scan") || owner.opset < 9)) return;
      if (scope.iteration) suffix += text("@{}", *scope.iteration);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.has_output(i)) take_(node, node.outputs[i] + suffix, call.output(i), !call.context().scopes.empty());
    }
  }

 private:
  Take take_;
};

// The report on the worst runner, with what was wrong with the others.
Report merge_runners(std::vector<std::pair<std::string, Report>> runners) {
  Names verdicts;
  for (auto& [name, report] : runners) {
    verdicts.push_back(text("runner '{}': {}", name, name_of(report.verdict())));
    for (Finding& culprit : report.culprits) culprit.runner = name;
    for (std::string& failure : report.failures) failure = text("runner '{}': {}", name, failure);
  }
  std::ranges::stable_sort(runners, std::greater{}, [](const auto& runner) { return runner.second.verdict(); });
  Report merged = std::move(runners[0].second);
  for (Report& other : runners | std::views::values | std::views::drop(1)) {
    std::ranges::move(other.culprits, std::back_inserter(merged.culprits));
    std::ranges::move(other.failures, std::back_inserter(merged.failures));
    merged.values_checked += other.values_checked;
  }
  merged.remarks.insert(merged.remarks.begin(),
                        text("{}. The figures are those of '{}'", join(verdicts, "; "), runners[0].first));
  return merged;
}

class Trial {
 public:
  // The model runs once as it is, so that what is wrong with it or its inputs is reported in the usual way.
  Trial(const Model& model, const Feeds& feeds, const Options& options)
      : model_(model), options_(options), graph_(plain_graph(model, *options.registry)) {
    for (const auto& [name, value] : feeds) feeds_[name] = move_to(at::kCPU, value);
    std::set<std::string> names{""};
    ValueObserver observer([&](const Node& node, const std::string& name, const Value& value, bool is_inner) {
      names.insert(is_inner ? name.substr(0, name.find('@')) : name);
      if (!is_inner && value.element_type() != ElementType::kUndefined && !node.inputs.empty())
        tensors_.push_back({name, {Type::Kind::kTensor, value.element_type()}});
    });
    Session(model, {.plan = PlanKind::kPlain, .registry = options.registry}).run(feeds_, {&observer, options.stop});
    for (const ValueInfo& output : model.graph.outputs) names.insert(output.name);
    require(options.allow != Precision::kFloat64, "only a lower precision can be allowed");
    for (const auto* bounds : {&options.atol, &options.rtol}) {
      for (const auto& [name, bound] : *bounds) {
        require(names.contains(name), "a bound is given for '{}', but the model computes no such value", name);
        require(bound >= 0, "a bound must be a number of at least 0");
      }
    }
  }

  Report operator()(const Dump& dump) const {
    if (dump.runners().empty()) return judge({std::make_shared<Dump>(dump)});
    std::vector<std::pair<std::string, Report>> reports;
    for (const Dump& runner : dump.runners()) reports.emplace_back(runner.runner(), (*this)(runner));
    return merge_runners(std::move(reports));
  }

  Report operator()(const Variant& variant) const {
    Feeds values = run_variant(variant);
    const Precision precision = variant.options.precision;
    const auto is_half = [&](const ValueInfo& declared) {
      const auto found = values.find(declared.name);
      return declared.type.element == ElementType::kFloat && found != values.end() &&
             found->second.element_type() == ElementType::kFloat16;
    };
    const bool is_float16 =
        precision == Precision::kFloat16 || std::ranges::any_of(tensors_, is_half) || is_converted(variant);
    const std::optional<Format> narrowest = Format::of(is_float16 ? Precision::kFloat16 : precision);
    Report report = judge({std::make_shared<Dump>(std::move(values)), narrowest});
    if (is_float16) report.keep_float32 = nodes_to_keep(report);
    return report;
  }

  Report operator()(const Runtime& runtime) const {
    const Feeds outputs = run_exposing(runtime, {});
    Names inner;
    for (const ValueInfo& tensor : tensors_) {
      if (!outputs.contains(tensor.name)) inner.push_back(tensor.name);
    }
    if (inner.empty()) return (*this)(Dump(outputs));
    std::string refusal;
    const auto try_exposing = [&](const Names& names) -> std::optional<Feeds> {
      try {
        return run_exposing(runtime, names);
      } catch (const Error& error) {
        require(!options_.stop.stop_requested(), "{}", error.what());
        refusal = error.what();
        return std::nullopt;
      }
    };

    const auto leaves_outputs = [&](const std::optional<Feeds>& values) {
      return values && std::ranges::all_of(outputs, [&](const auto& output) {
               return distance_between(values->at(output.first), output.second).absolute == 0;
             });
    };

    std::optional<Feeds> all = try_exposing(inner);
    const bool is_unchanged = leaves_outputs(all);
    std::optional<Report> exposed = all ? std::optional((*this)(Dump(std::move(*all)))) : std::nullopt;
    if (exposed && (is_unchanged || exposed->verdict() == Verdict::kMismatch)) return *exposed;
    Report report = (*this)(Dump(outputs));
    if (report.verdict() == Verdict::kInconclusive) {
      // Only values whose exposure changes nothing can speak for these outputs.
      std::optional<Feeds> most;
      largest_allowed(inner, [&](const Names& names) {
        std::optional<Feeds> values = try_exposing(names);
        return leaves_outputs(values) && (most = std::move(values));
      });
      if (most) report = (*this)(Dump(std::move(*most)));
    } else if (!report.culprits.empty()) {
      // The fault lies in something that exposing turns off. Expose all that leaves it there.
      largest_allowed(inner, [&](const Names& names) {
        std::optional<Feeds> values = try_exposing(names);
        Report narrower = values ? (*this)(Dump(std::move(*values))) : Report{};
        if (narrower.culprits.empty()) return false;
        report = std::move(narrower);
        return true;
      });
      for (Finding& culprit : report.culprits) culprit.dump_next.clear();
    }
    if (!exposed) {
      report.remarks.push_back("the runtime failed when all values were exposed: " + refusal);
    } else if (report.verdict() == Verdict::kMismatch) {
      report.remarks.emplace_back(
          "the fault goes away when all values are exposed, so it is likely in a fusion of these nodes");
    } else {
      exposed->results = std::move(report.results);
      exposed->remarks.emplace_back(
          "exposing intermediate values changed the outputs; both runs are within their bounds");
      return *exposed;
    }
    return report;
  }

 private:
  Report judge(Evidence evidence) const {
    const std::optional<Format> allowed = Format::of(options_.allow);
    if (allowed && (!evidence.narrowest || allowed->epsilon > evidence.narrowest->epsilon))
      evidence.narrowest = allowed;
    const bool is_narrow = evidence.narrowest && evidence.narrowest->epsilon > epsilon_of(at::kFloat);
    const std::string held_in = is_narrow ? text(", with floats held as {}", evidence.narrowest->name) : "";
    Report report = judge_with_appeals(graph_, feeds_, std::move(evidence), options_);
    const auto fixed = fixed_bound(options_, "");
    report.rule =
        fixed ? text("within {:g} + {:g}·|expected| of float64", fixed->first, fixed->second)
              : text("within {:g} times the rounding error that each value's type, operator and operands allow{}",
                     kMargin, held_in);
    std::set<std::string> named;
    for (const auto* bounds : {&options_.atol, &options_.rtol})
      std::ranges::copy(std::views::keys(*bounds), std::inserter(named, named.end()));
    named.erase("");
    for (const std::string& name : named) {
      const auto [atol, rtol] = *fixed_bound(options_, name);
      report.rule += text("; '{}' within {:g} + {:g}·|expected|", name, atol, rtol);
    }
    return report;
  }

  // A converter may rename every value that it makes float16, but not the weights' type.
  bool is_converted(const Variant& variant) const {
    const auto has_half_weights = [](const Model& model) {
      return std::ranges::count(model.graph.initializers, ElementType::kFloat16,
                                [](const Constant& weight) { return weight.value.element_type(); }) > 0;
    };
    return variant.model && has_half_weights(*variant.model) && !has_half_weights(model_);
  }

  Feeds run_variant(const Variant& variant) const {
    SessionOptions options = variant.options;
    if (options.registry == &standard_registry()) options.registry = options_.registry;
    const Session session(variant.model.value_or(model_), options);
    Feeds feeds = feeds_;
    for (const ValueInfo& input : session.inputs()) {
      const auto found = feeds.find(input.name);
      if (found != feeds.end() && is_real(found->second) && input.type.element == ElementType::kFloat16)
        found->second = found->second.tensor().to(at::kHalf);
    }
    Feeds values;
    ValueObserver observer([&](const Node&, const std::string& name, const Value& value, bool is_inner) {
      if (!is_inner || !values.contains(name)) values[name] = move_to(at::kCPU, value);
    });
    const Values results = session.run(feeds, {&observer, options_.stop});
    for (size_t i = 0; i < results.size(); ++i) values[session.outputs()[i].name] = move_to(at::kCPU, results[i]);
    return values;
  }

  Feeds run_exposing(const Runtime& runtime, const Names& names) const {
    Model model = model_;
    // Values inside a function can be outputs only once it is inlined.
    if (!names.empty() && !model.functions.empty()) {
      model.graph = inline_functions(model_);
      for (const Function& function : std::exchange(model.functions, {}))
        model.opsets.insert(function.opsets.begin(), function.opsets.end());
      for (size_t i = 0; i < model.graph.nodes.size(); ++i) model.graph.nodes[i].name = text("n{}", i);
    }
    const std::set<std::string> wanted(names.begin(), names.end());
    std::ranges::copy_if(tensors_, std::back_inserter(model.graph.outputs),
                         [&](const ValueInfo& tensor) { return wanted.contains(tensor.name); });
    const Values results = in_context([] { return "the suspect"; }, [&] { return runtime(model, feeds_); });
    require(results.size() == model.graph.outputs.size(), "the suspect gave {} outputs, but the model has {}",
            results.size(), model.graph.outputs.size());
    Feeds values;
    for (size_t i = 0; i < results.size(); ++i) {
      // OpenCV gives nothing for a value that it has fused away.
      if (i >= model_.graph.outputs.size() && results[i].is_none()) continue;
      const auto [known, is_new] = values.emplace(model.graph.outputs[i].name, move_to(at::kCPU, results[i]));
      if (!is_new) agreed(known->first, known->second, move_to(at::kCPU, results[i]));
    }
    return values;
  }

  std::optional<Names> nodes_to_keep(Report& report) const {
    const auto run = [&](Precision precision, Names kept, Observer* observer = nullptr) {
      const SessionOptions options{.plan = PlanKind::kPlain,
                                   .precision = precision,
                                   .keep_float32 = std::move(kept),
                                   .registry = options_.registry};
      return Session(model_, options).run(feeds_, {observer, options_.stop});
    };
    // The nodes that write or read a number beyond float16 are the first guess.
    std::set<std::string> out_of_range;
    std::set<std::string> all;
    std::set<std::string> guess;
    ValueObserver observer([&](const Node& node, const std::string& name, const Value& value, bool) {
      all.insert(node.id());
      if (is_real(value) && first_lost_number(value.tensor().to(at::kHalf), value))
        out_of_range.insert(name.substr(0, name.find('@')));
      const auto is_out = [&](const std::string& other) { return out_of_range.contains(other); };
      if (std::ranges::any_of(node.inputs, is_out) || std::ranges::any_of(node.outputs, is_out))
        guess.insert(node.id());
    });
    const Values exact = run(Precision::kFloat64, {}, &observer);
    const auto suffices = [&](const Names& kept) {
      Values results;
      try {
        results = run(Precision::kFloat16, kept);
      } catch (const Error& error) {
        require(!options_.stop.stop_requested(), "{}", error.what());
        return false;
      }
      return std::ranges::all_of(std::views::iota(size_t{0}, results.size()), [&](size_t i) {
        const auto fixed = fixed_bound(options_, report.outputs[i]);
        if (!fixed || layout_of(results[i]) != layout_of(exact[i]))
          return distance_between(results[i], exact[i]).relative <= kSpoiledFrom;
        return measure(results[i], {.reference = exact[i], .fixed = fixed}).wrong == 0;
      });
    };
    if (suffices({})) return Names{};
    for (const auto* candidates : {&guess, &all}) {
      Names kept;
      for (const Node& node : graph_.nodes) {
        if (candidates->contains(node.id())) kept.push_back(node.id());
      }
      std::ranges::copy_if(
          *candidates, std::back_inserter(kept),
          [outer = std::set(kept.begin(), kept.end())](const std::string& id) { return !outer.contains(id); });
      if (kept.empty() || !suffices(kept)) continue;
      const auto without = [&](const Names& spared) {
        Names rest = kept;
        std::erase_if(
            rest, [gone = std::set(spared.begin(), spared.end())](const std::string& id) { return gone.contains(id); });
        return rest;
      };
      return without(largest_allowed(kept, [&](const Names& spared) { return suffices(without(spared)); }));
    }
    report.remarks.emplace_back("keeping nodes in float32 does not bring the outputs close to the referee's");
    return std::nullopt;
  }

  const Model& model_;
  Feeds feeds_;
  const Options& options_;
  Graph graph_;
  std::vector<ValueInfo> tensors_;  // What the nodes of the main graph compute.
};

}  // namespace

Report compare(const Model& model, const Feeds& feeds, const Suspect& suspect, const Options& options) {
  const c10::AutoGradMode no_gradients(false);
  try {
    return std::visit(Trial(model, feeds, options), suspect);
  } catch (const std::exception& error) {
    throw Error(cause_of(error));
  }
}

Reproducer write_reproducer(const Finding& culprit, const std::filesystem::path& folder, const Suspect& suspect,
                            const Options& options) {
  culprit.save_reproducer(folder);
  const auto* variant = std::get_if<Variant>(&suspect);
  if (std::holds_alternative<Dump>(suspect) || (variant && variant->model))
    return {folder, std::nullopt,
            "the suspect cannot be run on another model, so it is not known whether the fault shows there"};
  try {
    const Model model = Model::load(folder / "model.onnx");
    const Feeds feeds = load_input_folder(folder / "test_data_set_0",
                                          Session(model, {.plan = PlanKind::kPlain, .registry = options.registry}));
    // The case has few of the names that bounds or options may be given for.
    Options own = options;
    for (auto* bounds : {&own.atol, &own.rtol})
      std::erase_if(*bounds, [&](const auto& bound) {
        return !bound.first.empty() && bound.first != model.graph.outputs[0].name;
      });
    const bool shows = !compare(model, feeds, suspect, own).culprits.empty();
    return {folder, shows,
            shows ? "the suspect shows the fault on it too"
                  : "the suspect does not show the fault on it, so the fault needs more of the model"};
  } catch (const Error& error) {
    require(!options.stop.stop_requested(), "{}", error.what());
    return {folder, std::nullopt, text("the suspect could not be run on it: {}", error.what())};
  }
}

}  // namespace rushlight::parity
