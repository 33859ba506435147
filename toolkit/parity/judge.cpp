#include "toolkit/parity/judge.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "support/text.h"
#include "toolkit/parity/draws.h"
#include "toolkit/parity/ties.h"

namespace rushlight::parity {
namespace {

// A difference from the referee is worth a note from this many roundings on.
constexpr double kAmplifiedFrom = 1000;
// Beyond this, how many times an error is its bound says nothing more.
constexpr double kLargestShownExcess = 1e6;

// A dump may hold numbers in a wider type than the declared one, as a script in float64 does.
bool is_wider(const Value& given, const Value& declared) {
  const ElementType type = leaf_type(given);
  const ElementType wanted = leaf_type(declared);
  if (!is_real(type) || wanted == ElementType::kString) return false;
  if (is_real(wanted)) return bit_width(dtype_of(type)) > bit_width(dtype_of(wanted));
  return type == ElementType::kDouble && distance_between(converted_like(given, declared), given).absolute == 0;
}

Finding finding_of(const Measurement& result) {
  if (result.new_nans + result.new_infinities > 0) {
    return {result.new_infinities > 0 ? Cause::kOverflow : Cause::kFirstNan,
            {},
            text("of {} elements, {} are NaN and {} infinite without cause", result.count, result.new_nans,
                 result.new_infinities)};
  }
  if (result.wrong == 0) return {.detail = result.overall_fault};
  const std::string by = result.excess < kLargestShownExcess ? text(", by up to {:.3g} times", result.excess) : "";
  return {.detail = text("{} of {} elements are out of bounds{}", result.wrong, result.count, by)};
}

// The standard leaves open which integer an infinity or NaN is cast to, and so what arithmetic makes of that.
Tensor open_elements(const Node& node, const Tracks& inputs, const Value& output) {
  if (!output.is_tensor() || !c10::isIntegralType(output.tensor().scalar_type(), false)) return {};
  const bool is_cast = node.is("Cast") || node.is("CastLike");
  if (is_cast && is_real(inputs[0].local)) return ~inputs[0].local.tensor().isfinite();
  const auto is_node = [&](const char* op) { return node.is(op); };
  if (!is_cast && std::ranges::none_of(std::array{"Abs", "Add", "Div", "Mul", "Neg", "Sub"}, is_node)) return {};
  Tensor open;
  for (const Track& input : inputs | std::views::take(is_cast ? 1 : 2)) {
    if (input.open_elements.defined()) open = open.defined() ? open | input.open_elements : input.open_elements;
  }
  return open;
}

// The suspect's value with the referee's in the open elements. Nothing if that changes none.
std::optional<Value> without_open_elements(const Value& given, const Track& track) {
  if (!track.open_elements.defined()) return std::nullopt;
  const Value defined = at::where(track.open_elements, track.local.tensor(), given.tensor());
  return distance_between(defined, given).absolute > 0 ? std::optional(defined) : std::nullopt;
}

// From here on the run in float64 decides as `local` has, so that what it differs by later is rounding and not this.
void adopt_decision(const Tracks& inputs, Track& track) {
  if (distance_between(track.local, track.exact).absolute == 0) return;
  for (const Track& input : inputs) {
    if (is_real(input.local)) track.blur = std::max(track.blur, distance_between(input.local, input.exact).relative);
  }
  track.exact = track.local;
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
      referee_(options, evidence_.narrowest.value_or(Format(at::kDouble)), evidence_.is_strict) {
  find_inner_values();
}

Hearing Judge::operator()(const Feeds& feeds) && {
  const Dump& dump = *evidence_.dump;
  std::unordered_set<std::string> computed;
  for (const Node& node : graph_.nodes) computed.insert(node.outputs.begin(), node.outputs.end());
  for (const ValueInfo& output : graph_.outputs) report_.outputs.push_back(output.name);

  Tracks inputs;
  for (const ValueInfo& input : graph_.inputs) {
    const auto fed = feeds.find(input.name);
    const Value value = fed == feeds.end() ? Value{} : fed->second;
    inputs.push_back({value, value});
    if (value.is_none() || !dump.contains(input.name) || std::ranges::contains(report_.outputs, input.name)) continue;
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
    report_.results.push_back(check_output(name, outputs[i]));
  }
  conclude();
  return {std::move(report_), std::move(measurements_), std::move(open_choices_)};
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
      outcomes.at(i).track.open_elements = open_elements(node, arguments, outcomes.at(i).track.local);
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
  if (depth_ == 0 && std::ranges::contains(report_.outputs, name)) output_origins_[name] = track.origin;
  Check check{name + suffix, node.id(), node.op_type, describe(track.local)};
  if (outcome.expectation.arithmetic.is_random)
    add_finding(report_.notes, node,
                {Cause::kRandom, check, "runtimes draw different numbers, so only their distribution can be judged"},
                track.origin);
  if (!evidence_.dump->contains(check.value) || (depth_ > 0 && ambiguous_.contains(name))) {
    follow_hidden(node, check.value, outcome);
    follow_differences(node, inputs, check, false, outcome);
    return std::move(track);
  }

  used_.insert(check.value);
  const Type like = track.local.is_none() ? Type{} : Type::of(track.local);
  Value given = evidence_.dump->read(check.value, like);
  judge(node, inputs, name, given, outcome, check);
  // From here on, the suspect is held only to what follows from its own value.
  const Value declared = std::exchange(track.local, converted_like(given, track.local));
  const bool was_checked = !track.is_unknown;
  if (!was_checked) track.exact = track.local;
  track.samples.clear();
  track.is_unknown = track.is_fragile = track.holds_labels = false;
  track.open_choices = 0;
  track.is_given = is_real(track.local);
  follow_differences(node, inputs, check, was_checked, outcome);
  const Value typed = declared.is_tensor() ? Value(at::empty({}, declared.tensor().scalar_type())) : Value{};
  track.origin = lineage_.add_known(
      name,
      [dump = evidence_.dump, key = check.value, like, typed] { return converted_like(dump->read(key, like), typed); },
      false);
  return std::move(track);
}

void Judge::follow_hidden(const Node& node, const std::string& key, Outcome& outcome) {
  Track& track = outcome.track;
  std::vector<Choice> choices;
  for (Alternative& alternative : outcome.alternatives) {
    const Choice& choice = choices.emplace_back(key, std::move(alternative));
    if (!evidence_.choices.contains(choice)) continue;
    track.local = with_alternative(track.local, choice.second);
    add_finding(report_.notes, node,
                {Cause::kNearTie,
                 {key, node.id(), node.op_type, describe(track.local)},
                 "the later values show that it fell on the other side of a near-tie"},
                track.origin);
  }
  const bool has_flips = outcome.is_stepped && !outcome.expectation.ties.empty() && !track.samples.empty();
  if (has_flips && evidence_.is_strict) track.samples.clear();
  if (!choices.empty() || has_flips || outcome.expectation.arithmetic.is_random)
    lineage_.mark_uncertain(track.origin, std::move(choices));
}

void Judge::judge(const Node& node, const Tracks& inputs, const std::string& name, Value& given, Outcome& outcome,
                  Check& check) {
  Track& track = outcome.track;
  const bool is_drawn = outcome.expectation.arithmetic.is_random && node.subgraphs().empty() &&
                        !track.local.is_none() && std::ranges::none_of(inputs, &Track::is_unknown);
  if (track.is_unknown && !is_drawn) {
    ++unjudged_;
    track.blur = HUGE_VAL;  // Any error may have passed here.
    return;
  }
  outcome.expectation.fixed = fixed_bound(options_, name);
  const auto output = static_cast<size_t>(std::ranges::find(node.outputs, name) - node.outputs.begin());
  std::optional<Finding> finding = check_form(given, track, check);
  if (!finding && !is_drawn) {
    const std::optional<Value> defined = without_open_elements(given, track);
    if (defined)
      report_.remarks.push_back(
          text("'{}' has another integer for an infinity or NaN, which the standard leaves open", check.value));
    finding = examine(node, inputs, output, defined.value_or(given), outcome, check);
  }
  if (const auto objection =
          !finding && is_drawn ? find_implausibility(node, inputs, output, given.tensor()) : std::nullopt) {
    finding = {.detail = *objection};
    check.excess = HUGE_VAL;
  }
  if (finding) {
    const bool is_fault = finding->cause != Cause::kNearTie;
    finding->check = check;
    if (is_fault && track.follows_a_fault) later_culprits_.insert(check.value);
    track.follows_a_fault |= check.excess > kMargin;
    track.is_explained |= is_fault;
    if (!is_fault && !measurements_.contains(check.value)) track.blur = HUGE_VAL;  // It has another shape.
    if (is_fault)
      std::ranges::copy(lineage_.choices_above(track.origin), std::inserter(open_choices_, open_choices_.end()));
    add_finding(is_fault ? report_.culprits : report_.notes, node, std::move(*finding), track.origin);
  }
  if (!is_drawn || finding) record(check, name);
  if (is_drawn && !finding) ++report_.values_checked;
}

// Brings integers that a dump holds as doubles into their own type.
std::optional<Finding> Judge::check_form(Value& given, const Track& track, Check& check) const {
  const ElementType type = leaf_type(given);
  const ElementType declared = leaf_type(track.local);
  const bool fits = layout_of(given) == layout_of(track.local);
  if (fits && (type == declared || (evidence_.narrowest && is_real(type) && is_real(declared)) ||
               is_wider(given, track.local))) {
    if (!is_real(declared)) given = converted_like(given, track.local);
    return std::nullopt;
  }
  const std::string detail = text("it is {}, expected {}", describe(given), check.type);
  if (!fits && track.is_fragile) return Finding{Cause::kNearTie, {}, detail + ", which a near-tie can explain"};
  check.local = check.total = {HUGE_VAL, HUGE_VAL, HUGE_VAL, 0};
  check.excess = HUGE_VAL;
  return Finding{fits ? Cause::kDtype : Cause::kShape, {}, detail};
}

std::optional<Finding> Judge::examine(const Node& node, const Tracks& inputs, size_t output, const Value& given,
                                      const Outcome& outcome, Check& check) {
  const Expectation& expectation = outcome.expectation;
  const Track& track = outcome.track;
  check.total = distance_between(given, track.exact, expectation.held_in);
  check.inherited = distance_between(expectation.reference, track.exact).relative;
  Measurement& result = measurements_[check.value] = measure(given, expectation);
  // The declared types overflow above it, but the suspect has kept those values in wider ones.
  if (!result.passes() && track.spoiled_by && check.total.relative < kSpoiledFrom)
    result = {.distance = check.total, .resolution = kSpoiledFrom};
  check.local = result.distance;
  check.excess = result.excess;
  check.worst_element = result.worst_element;
  if (result.passes()) {
    if (result.ties == 0) return std::nullopt;
    return Finding{
        Cause::kNearTie, {}, text("{} of {} elements fell on the other side of a near-tie", result.ties, result.count)};
  }
  Finding finding = finding_of(result);
  finding.histogram = result.histogram;
  if (finding.cause == Cause::kWrongResult &&
      looks_rounded(node, inputs, output, given, outcome, result.distance.relative)) {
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
    if (epsilon_of(narrow) <= expectation.held_in.epsilon) return false;
    const auto fits = [&](const Value& value) {
      return distance_between(value, value.tensor().to(narrow)).absolute == 0;
    };
    if (fits(given) && !fits(outcome.track.local) && error < kMargin * epsilon_of(narrow)) return true;
    const Values rounded = node.inputs == node.outputs ? Values{} : referee_.evaluate_rounded(node, inputs, narrow);
    return !rounded.empty() && distance_between(given, rounded[output]).relative < error / 4;
  });
}

// Notes where a value first parts from the model in float64 though no node is at fault.
void Judge::follow_differences(const Node& node, const Tracks& inputs, const Check& check, bool was_checked,
                               Outcome& outcome) {
  Track& track = outcome.track;
  const Expectation& expectation = outcome.expectation;
  const std::optional<int64_t> lost = first_lost_number(track.local, track.exact);
  if (track.spoiled_by && !lost && distance_between(track.local, track.exact).relative < kSpoiledFrom)
    track.spoiled_by.reset();
  if (track.spoiled_by || track.is_unknown || track.exact.is_none() || !report_.culprits.empty()) return;
  if (lost) {
    note_lost_number(node, check, *lost, outcome);
    return;
  }
  if (!is_real(leaf_type(track.local)) || (outcome.is_stepped && expectation.arithmetic.jumps)) {
    if (was_checked && check.total.absolute > 0 && !inputs.empty()) {
      add_finding(report_.notes, node,
                  {Cause::kNearTie, check, "rounding above it decides otherwise than float64 does"}, track.origin);
      if (measurements_.contains(check.value)) track.blur = std::max(track.blur, measurements_[check.value].resolution);
    }
    if (outcome.is_stepped) adopt_decision(inputs, track);
    return;
  }
  const double worth_a_note = std::min(kAmplifiedFrom * expectation.held_in.epsilon, 2 * kSpoiledFrom);
  const bool is_saturated = check.total.absolute > expectation.held_in.largest;
  if (!was_checked || track.is_explained || check.total.relative <= worth_a_note || is_saturated || inputs.empty())
    return;
  track.is_explained = true;
  add_finding(report_.notes, node,
              {Cause::kAmplifiedRounding, check,
               text("honest rounding has grown to a relative error of {:.2g}", check.total.relative)},
              track.origin);
}

void Judge::note_lost_number(const Node& node, Check check, int64_t place, Outcome& outcome) {
  Track& track = outcome.track;
  const bool is_nan = numbers_of(track.local)[place].isnan().item<bool>();
  check.worst_element = describe_element(track.local, track.exact, place);
  const size_t position = report_.notes.size();
  add_finding(report_.notes, node,
              {is_nan ? Cause::kFirstNan : Cause::kOverflow, std::move(check),
               is_nan ? "rounding above it gives NaN here, where float64 gives a number"
                      : text("it leaves the range of {}", outcome.expectation.held_in.name)},
              track.origin);
  if (report_.notes.size() > position) track.spoiled_by = position;
}

void Judge::record(const Check& check, const std::string& name) {
  ++report_.values_checked;
  const auto [row, is_new] = rows_.emplace(name, report_.checks.size());
  if (is_new) report_.checks.push_back(check);
  if (check.excess > report_.checks[row->second].excess) report_.checks[row->second] = check;
}

// A node is reported once for each cause, however many outputs and iterations it has.
void Judge::add_finding(std::vector<Finding>& list, const Node& node, Finding finding, size_t origin) {
  if (!reported_.emplace(finding.check.node, finding.cause).second) return;
  finding.opset = node.opset;
  for (const auto& [key, attribute] : node.attributes) finding.attributes.push_back(key + "=" + describe(attribute));
  lineage_.describe(origin, finding, finding.cause < Cause::kAmplifiedRounding ? options_.registry : nullptr);
  list.push_back(std::move(finding));
}

}  // namespace rushlight::parity
