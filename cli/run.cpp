#include <algorithm>
#include <iostream>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/device.h"
#include "rushlight/display.h"
#include "rushlight/files.h"
#include "rushlight/observers.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

namespace fs = std::filesystem;

constexpr size_t kShownOperators = 10;

Session compile(Model model, const Arguments& arguments) {
  SessionOptions options = arguments.session;
  if (std::ranges::contains(options.outputs, "all")) {
    options.outputs.clear();
    for (const Node& node : model.graph.nodes)
      std::ranges::remove_copy(node.outputs, std::back_inserter(options.outputs), "");
    std::set<std::string> listed(options.outputs.begin(), options.outputs.end());
    for (const ValueInfo& output : model.graph.outputs) {
      if (listed.insert(output.name).second) options.outputs.push_back(output.name);
    }
  }
  return Session(std::move(model), options);
}

bool saves_npz(const Arguments& arguments) { return extension_of(arguments.saved_outputs) == ".npz"; }
fs::path output_file(const fs::path& folder, size_t index) { return folder / text("output_{}.pb", index); }

// What can be refused before the run is refused before it.
void check_destinations(const Arguments& arguments, const Session& session, Paths read) {
  Paths written{arguments.profile, arguments.saved_outputs};
  if (saves_npz(arguments)) {
    for (const ValueInfo& output : session.outputs()) {
      require(fits_npy(output.type), "output '{}' is {}, which .npz cannot hold; give --save-outputs a folder instead",
              output.name, describe(output.type));
    }
  } else if (!arguments.saved_outputs.empty()) {
    require(!fs::is_regular_file(arguments.saved_outputs) && extension_of(arguments.saved_outputs) != ".npy",
            "--save-outputs takes a .npz file or a folder, not '{}'", arguments.saved_outputs.string());
    for (size_t i = 0; i < session.outputs().size(); ++i) written.push_back(output_file(arguments.saved_outputs, i));
  }
  std::ranges::copy(input_files(arguments.inputs, session), std::back_inserter(read));
  refuse_to_overwrite(read, written);
}

void save_outputs(const Arguments& arguments, const Session& session, const std::vector<Value>& results) {
  std::vector<Constant> named;
  for (size_t i = 0; i < results.size(); ++i) named.push_back({session.outputs()[i].name, results[i]});
  if (saves_npz(arguments)) {
    save_npz(arguments.saved_outputs, named);
    return;
  }
  fs::create_directories(arguments.saved_outputs);
  for (size_t i = 0; i < named.size(); ++i)
    save_proto_value(output_file(arguments.saved_outputs, i), named[i], session.outputs()[i].type);
}

// Lets two observers watch one run. The second is timed inside the first.
class Both final : public Observer {
 public:
  Both(Observer& outer, Observer& inner) : outer_(&outer), inner_(&inner) {}
  void before(const Node& node, const Call& call) override {
    outer_->before(node, call);
    inner_->before(node, call);
  }
  void after(const Node& node, const Call& call) override {
    inner_->after(node, call);
    outer_->after(node, call);
  }
  void declined(const Node& node) override {
    outer_->declined(node);
    inner_->declined(node);
  }

 private:
  Observer* outer_;
  Observer* inner_;
};

std::vector<Value> observed_run(const Arguments& arguments, const Session& session, const Feeds& feeds,
                                Profiler& profiler) {
  TraceWriter trace(arguments.json ? std::cerr : std::cout);
  Both both(trace, profiler);
  const bool profiles = !arguments.profile.empty();
  const auto progress = arguments.trace ? nullptr : std::make_unique<Progress>("running");
  if (profiles)
    session.run(feeds, {.stop = arguments.stop});  // A first run also builds kernels and touches new memory.
  if (!arguments.trace) return session.run(feeds, {profiles ? &profiler : nullptr, arguments.stop});
  return session.run(feeds, {profiles ? static_cast<Observer*>(&both) : &trace, arguments.stop});
}

void print_costs(const std::vector<Profiler::Cost>& costs) {
  double total = 0;
  for (const Profiler::Cost& cost : costs) total += cost.milliseconds;
  print_line("");
  print_line(text("{:<32}{:>8}{:>12}{:>8}{:>10}", "operator", "calls", "ms", "share", "declined"));
  for (const Profiler::Cost& cost : costs | std::views::take(kShownOperators)) {
    print_line(text("{:<32}{:>8}{:>12.3f}{:>7.1f}%{:>10}", cost.op, cost.calls, cost.milliseconds,
                    100 * cost.milliseconds / total, cost.declines));
  }
}

}  // namespace

ExitStatus run_command(const Arguments& arguments) {
  std::optional<Progress> progress(std::in_place, "loading");
  MappedModel source(arguments.model);
  const Session session = compile(std::move(source.model), arguments);
  progress.reset();
  const Feeds feeds = gather_inputs(arguments.inputs, session);
  check_destinations(arguments, session, source.files);
  Profiler profiler;
  std::vector<Value> results = observed_run(arguments, session, feeds, profiler);
  for (Value& result : results) result = move_to(at::kCPU, result);
  source.require_unchanged();
  if (!arguments.saved_outputs.empty()) save_outputs(arguments, session, results);
  if (!arguments.profile.empty()) write_file(arguments.profile, profiler.chrome_trace());

  Json report{{"outputs", Json::array()}};
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = session.outputs()[i].name;
    Json& output = report["outputs"].emplace_back(
        Json{{"name", name}, {"type", describe(results[i])}, {"preview", preview(results[i])}});
    if (results[i].element_type() != ElementType::kUndefined) {
      output.update({{"dtype", name_of(results[i].element_type())}, {"shape", results[i].shape().vec()}});
    }
    if (!arguments.json) print_line(text("{}: {} = {}", name, describe(results[i]), preview(results[i])));
  }
  for (const Profiler::Cost& cost : profiler.costs())
    report["profile"].push_back(
        {{"op", cost.op}, {"calls", cost.calls}, {"ms", cost.milliseconds}, {"declined", cost.declines}});
  if (arguments.json) {
    print_json(report);
  } else if (!arguments.profile.empty()) {
    print_costs(profiler.costs());
  }
  return kDone;
}

}  // namespace rushlight::cli
