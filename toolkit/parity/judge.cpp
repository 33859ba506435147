#include "toolkit/parity/judge.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace rushlight::parity {
namespace {

// A difference from the referee is worth a note from this many roundings on.
constexpr double kAmplifiedFrom = 1000;

void name_neighbours(const Graph& graph, std::multimap<std::string, Finding*>& findings) {
  std::unordered_map<std::string, const Node*> producers;
  for (const Node& node : graph.nodes) {
    for (const Graph* inner : node.subgraphs()) name_neighbours(*inner, findings);
    for (const std::string& input : node.inputs) {
      const auto producer = producers.find(input);
      if (producer == producers.end()) continue;
      for (auto [entry, end] = findings.equal_range(node.id()); entry != end; ++entry)
        entry->second->producers.push_back(producer->second->id());
      for (auto [entry, end] = findings.equal_range(producer->second->id()); entry != end; ++entry)
        entry->second->consumers.push_back(node.id());
    }
    for (const std::string& output : node.outputs) {
      if (!output.empty()) producers[output] = &node;
    }
  }
}

bool is_real_type(ElementType type) {
  return type != ElementType::kUndefined && type != ElementType::kString && rushlight::is_real(dtype_of(type));
}

}  // namespace

std::optional<std::pair<double, double>> fixed_bound(const Options& options, const std::string& name) {
  const auto find = [&](const std::map<std::string, double>& bounds) {
    const auto found = bounds.contains(name) ? bounds.find(name) : bounds.find("");
    return found == bounds.end() ? std::nullopt : std::optional(found->second);
  };
  const auto atol = find(options.atol);
  const auto rtol = find(options.rtol);
  return atol || rtol ? std::optional(std::pair(atol.value_or(0), rtol.value_or(0))) : std::nullopt;
}

Judge::Judge(const Graph& graph, Evidence evidence, const Options& options)
    : graph_(graph),
      evidence_(std::move(evidence)),
      options_(options),
      referee_(options, evidence_.narrowest.value_or(at::kDouble)) {
  find_inner_values();
}

Report Judge::operator()(const Feeds& feeds) && {
  const Dump& dump = *evidence_.dump;
  std::unordered_set<std::string> computed;
  for (const Node& node : graph_.nodes) computed.insert(node.outputs.begin(), node.outputs.end());
  for (const ValueInfo& output : graph_.outputs) report_.outputs.push_back(output.name);

  Tracks inputs;
  for (const ValueInfo& input : graph_.inputs) {
    const auto fed = feeds.find(input.name);
    const Value value = fed == feeds.end() ? Value{} : fed->second;
    inputs.push_back({value, value});
    if (value.is_none() || !dump.contains(input.name) || std::ranges::count(report_.outputs, input.name) > 0) continue;
    used_.insert(input.name);
    if (distance_between(converted_like(dump.read(input.name, Type::of(value)), value), value).absolute > 0)
      report_.failures.push_back(text("the dump was made from another input '{}' than the one given", input.name));
  }
  Tracks outputs = walk(graph_, std::move(inputs), "");
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = report_.outputs[i];
    if (!computed.contains(name)) {
      const Node copy{.op_type = "Identity", .inputs = {name}, .outputs = {name}, .opset = 21};
      outputs[i] = settle(copy, {outputs[i]}, name, "", referee_.outcome_of(outputs[i]));
    }
    check_output(name, outputs[i]);
  }
  conclude();
  return std::move(report_);
}

Track Judge::known(const std::string& name, Track track, bool is_weight) {
  track.origin = lineage_.add_known(name, [value = track.local] { return value; }, is_weight);
  return track;
}

Tracks Judge::walk(const Graph& graph, Tracks inputs, const std::string& suffix) {
  std::unordered_map<std::string, Track> live;
  std::unordered_map<std::string, size_t> readers;
  for (const Constant& weight : graph.initializers)
    live[weight.name] = known(weight.name, {weight.value, weight.value}, true);
  live[""] = known("", {}, true);
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const std::string& name = graph.inputs[i].name;
    if (!live.contains(name) || (!name.empty() && !inputs[i].local.is_none()))
      live[name] = known(name, std::move(inputs[i]), false);
  }
  for (const ValueInfo& output : graph.outputs) ++readers[output.name];
  for (const Node& node : graph.nodes) {
    for (const std::string& input : node.inputs) ++readers[input];
  }

  for (const Node& node : graph.nodes) {
    Tracks arguments;
    for (const std::string& input : node.inputs) {
      arguments.push_back(live.at(input));
      if (--readers[input] == 0 && !input.empty()) live.erase(input);
    }
    std::vector<Outcome> outcomes;
    if (const std::optional<Tracks> results = descend(node, arguments, suffix)) {
      for (const Track& result : *results) outcomes.push_back(referee_.outcome_of(result));
    } else {
      outcomes = referee_.evaluate(node, arguments);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!node.has_output(i)) continue;
      Track track = settle(node, arguments, node.outputs[i], suffix, std::move(outcomes.at(i)));
      if (readers[node.outputs[i]] > 0) live[node.outputs[i]] = std::move(track);
    }
  }
  Tracks outputs;
  for (const ValueInfo& output : graph.outputs) outputs.push_back(live.at(output.name));
  return outputs;
}

Track Judge::settle(const Node& node, const Tracks& inputs, const std::string& name, const std::string& suffix,
                    Outcome outcome) {
  Track& track = outcome.track;
  std::vector<size_t> origins;
  for (const Track& input : inputs) origins.push_back(input.origin);
  track.origin = lineage_.add_computed(name, node, std::move(origins));
  Check check{name + suffix, node.id(), node.op_type, describe(track.local)};
  if (outcome.expectation.arithmetic.is_random)
    add_finding(report_.notes, {Cause::kRandom, check, "runtimes draw different numbers, so it is not judged"},
                track.origin);
  if (!evidence_.dump->contains(check.value) || (depth_ > 0 && ambiguous_.contains(name))) {
    follow_differences(inputs, check, outcome.expectation, false, track);
    return std::move(track);
  }

  used_.insert(check.value);
  const Type like = track.local.is_none() ? Type{} : Type::of(track.local);
  const Value given = evidence_.dump->read(check.value, like);
  const bool is_judged = !track.is_unknown || (outcome.expectation.arithmetic.is_random && node.subgraphs().empty() &&
                                               describe(given) != check.type);
  if (is_judged) {
    outcome.expectation.fixed = fixed_bound(options_, name);
    const auto output = static_cast<size_t>(std::ranges::find(node.outputs, name) - node.outputs.begin());
    if (std::optional<Finding> finding = examine(node, inputs, output, given, outcome, check)) {
      finding->check = check;
      if (track.follows_a_fault) later_culprits_.insert(check.value);
      track.follows_a_fault |= check.excess > kMargin;
      track.is_explained = true;
      add_finding(finding->cause == Cause::kNearTie ? report_.notes : report_.culprits, std::move(*finding),
                  track.origin);
    }
    record(check, name);
  } else {
    ++unjudged_;
  }
  // From here on, the suspect is held only to what follows from its own value.
  const Value declared = std::exchange(track.local, converted_like(given, track.local));
  track.samples.clear();
  track.is_unknown = track.is_fragile = false;
  follow_differences(inputs, check, outcome.expectation, is_judged, track);
  const ElementType type = leaf_type(declared);
  const Value typed = declared.is_tensor() ? Value(at::empty({}, dtype_of(type))) : Value{};
  track.origin = lineage_.add_known(
      name,
      [dump = evidence_.dump, key = check.value, like, typed] { return converted_like(dump->read(key, like), typed); },
      false);
  return std::move(track);
}

std::optional<Finding> Judge::examine(const Node& node, const Tracks& inputs, size_t output, const Value& given,
                                      const Outcome& outcome, Check& check) {
  const auto& [track, expectation] = outcome;
  const ElementType type = leaf_type(given);
  const ElementType declared = leaf_type(track.local);
  const bool fits = layout_of(given) == layout_of(track.local);
  if (!fits || (type != declared && !(evidence_.narrowest && is_real_type(type) && is_real_type(declared)))) {
    const std::string detail = text("it is {}, expected {}", describe(given), check.type);
    if (!fits && track.is_fragile) return Finding{Cause::kNearTie, {}, detail + ", which a near-tie can explain"};
    check.local = check.total = {HUGE_VAL, HUGE_VAL, HUGE_VAL, 0};
    check.excess = HUGE_VAL;
    return Finding{fits ? Cause::kDtype : Cause::kShape, {}, detail};
  }
  const Measurement result = measure(given, expectation);
  check.local = result.distance;
  check.excess = result.excess;
  check.worst_element = result.worst_element;
  check.total = distance_between(given, track.exact, expectation.held_in);
  check.inherited = distance_between(expectation.reference, track.exact).relative;
  if (result.wrong == 0) {
    const bool is_output = depth_ == 0 && std::ranges::count(report_.outputs, check.value) > 0;
    if (is_output && result.looseness > std::max(kSpoiledFrom, 8 * kMargin * epsilon_of(expectation.held_in))) {
      report_.remarks.push_back(
          text("rounding alone could move '{}' by {:.0f}% of its size, so a smaller fault would pass; more values "
               "would tell",
               check.value, 100 * result.looseness));
    }
    if (result.ties == 0) return std::nullopt;
    return Finding{
        Cause::kNearTie, {}, text("{} of {} elements fell on the other side of a near-tie", result.ties, result.count)};
  }
  Finding finding{.detail = text("{} of {} elements are out of bounds, by up to {:.3g} times", result.wrong,
                                 result.count, result.excess),
                  .histogram = result.histogram};
  if (result.new_nans + result.new_infinities > 0) {
    finding.cause = result.new_infinities > 0 ? Cause::kOverflow : Cause::kFirstNan;
    finding.detail = text("of {} elements, {} are NaN and {} infinite without cause", result.count, result.new_nans,
                          result.new_infinities);
  } else if (looks_rounded(node, inputs, output, given, outcome, result.distance.relative)) {
    finding.cause = Cause::kLowerPrecision;
    finding.detail += ", as 16-bit floats would make them";
  }
  return finding;
}

// Whether the error is what a narrower type gives: the result fits that type, or follows from operands rounded to it.
bool Judge::looks_rounded(const Node& node, const Tracks& inputs, size_t output, const Value& given,
                          const Outcome& outcome, double error) {
  const Expectation& expectation = outcome.expectation;
  if (!is_real(given)) return false;
  return std::ranges::any_of(std::array{at::kHalf, at::kBFloat16}, [&](at::ScalarType narrow) {
    if (epsilon_of(narrow) <= epsilon_of(expectation.held_in)) return false;
    const auto fits = [&](const Value& value) {
      return distance_between(value, value.tensor().to(narrow)).absolute == 0;
    };
    if (fits(given) && !fits(outcome.track.local) && error < kMargin * epsilon_of(narrow)) return true;
    const Values rounded = node.inputs == node.outputs ? Values{} : referee_.evaluate_rounded(node, inputs, narrow);
    return !rounded.empty() && distance_between(given, rounded[output]).relative < error / 4;
  });
}

// Notes where a value first parts from the model in float64 though no node is at fault.
void Judge::follow_differences(const Tracks& inputs, const Check& check, const Expectation& expectation,
                               bool was_checked, Track& track) {
  const bool has_lost = loses_numbers(track.local, track.exact);
  if (track.spoiled_by && !has_lost && distance_between(track.local, track.exact).relative < kSpoiledFrom)
    track.spoiled_by.reset();
  if (track.spoiled_by || track.is_explained || track.exact.is_none()) return;
  if (has_lost) {
    const bool is_nan = has_nan(track.local) && !has_nan(track.exact);
    const size_t position = report_.notes.size();
    add_finding(report_.notes,
                {is_nan ? Cause::kFirstNan : Cause::kOverflow, check,
                 is_nan ? "rounding above it gives NaN here, where float64 gives a number"
                        : text("it leaves the range of {}", rushlight::name_of(expectation.held_in))},
                track.origin);
    if (report_.notes.size() > position) track.spoiled_by = position;
    return;
  }
  const bool is_real_value = is_real_type(leaf_type(track.local));
  const double worth_a_note =
      is_real_value ? std::min(kAmplifiedFrom * epsilon_of(expectation.held_in), 2 * kSpoiledFrom) : 0;
  const bool is_saturated = is_real(track.exact) && check.total.absolute > largest_of(expectation.held_in);
  if (!was_checked || check.total.relative <= worth_a_note || is_saturated || inputs.empty()) return;
  track.is_explained = true;
  const bool is_tie = !is_real_value || expectation.arithmetic.jumps;
  add_finding(report_.notes,
              {is_tie ? Cause::kNearTie : Cause::kAmplifiedRounding, check,
               is_tie ? "rounding above it decides otherwise than float64 does"
                      : text("honest rounding has grown to a relative error of {:.2g}", check.total.relative)},
              track.origin);
}

void Judge::record(const Check& check, const std::string& name) {
  ++report_.values_checked;
  const auto [row, is_new] = rows_.emplace(name, report_.checks.size());
  if (is_new) report_.checks.push_back(check);
  if (check.excess > report_.checks[row->second].excess) report_.checks[row->second] = check;
}

// A node is reported once for each cause, however many outputs and iterations it has.
void Judge::add_finding(std::vector<Finding>& list, Finding finding, size_t origin) {
  if (!reported_.emplace(finding.check.node, finding.cause).second) return;
  lineage_.describe(origin, finding, finding.cause < Cause::kAmplifiedRounding ? options_.registry : nullptr);
  list.push_back(std::move(finding));
}

void Judge::check_output(const std::string& name, const Track& track) {
  if (!evidence_.dump->contains(name)) {
    report_.failures.push_back(text("output '{}' is missing", name));
    return;
  }
  if (track.spoiled_by) harmful_notes_.insert(*track.spoiled_by);
  // A fixed bound also holds for the error that has added up.
  const auto fixed = fixed_bound(options_, name);
  if (!fixed || !report_.culprits.empty() || !rows_.contains(name) || layout_of(track.local) != layout_of(track.exact))
    return;
  const bool is_random =
      std::ranges::any_of(report_.notes, [](const Finding& note) { return note.cause == Cause::kRandom; });
  if (const Measurement total = measure(track.local, {.reference = track.exact, .fixed = fixed});
      total.wrong > 0 && !is_random)
    report_.failures.push_back(
        text("output '{}' is out of its fixed bound, though no node alone is: {}", name, total.worst_element));
}

void Judge::conclude() {
  for (const size_t position : harmful_notes_ | std::views::reverse) {
    Finding& finding = report_.culprits.emplace_back(std::move(report_.notes[position]));
    finding.detail += ", and the outputs suffer from it";
    finding.check.excess = HUGE_VAL;
    std::rotate(report_.culprits.begin(), report_.culprits.end() - 1, report_.culprits.end());
    report_.notes.erase(report_.notes.begin() + static_cast<ptrdiff_t>(position));
  }
  std::ranges::stable_sort(report_.culprits, std::greater{}, [&](const Finding& culprit) {
    return std::pair(!later_culprits_.contains(culprit.check.value), culprit.check.excess);
  });
  std::multimap<std::string, Finding*> by_node;
  for (Finding& culprit : report_.culprits) by_node.emplace(culprit.check.node, &culprit);
  name_neighbours(graph_, by_node);

  if (report_.values_checked == 0) report_.failures.emplace_back("there is nothing to compare");
  if (unjudged_ > 0)
    report_.remarks.push_back(text(
        "{} values were not judged: they are unspecified, or follow from random numbers or a wrong shape", unjudged_));
  Names unused = evidence_.dump->names();
  std::erase_if(unused, [&](const std::string& name) { return used_.contains(name); });
  if (!unused.empty())
    report_.remarks.push_back(
        text("{} values match no node that ran and were ignored, such as '{}'", unused.size(), unused[0]));
}

}  // namespace rushlight::parity
