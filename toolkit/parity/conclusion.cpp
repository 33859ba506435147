// From the findings about single values to a verdict on the outputs.
#include <ATen/ATen.h>

#include <algorithm>

#include "support/text.h"
#include "toolkit/parity/judge.h"

namespace rushlight::parity {
namespace {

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

bool differs_only_by_infinities(const Track& track) {
  if (layout_of(track.local) != layout_of(track.exact)) return false;
  const Tensor given = numbers_of(track.local);
  return distance_between(given, at::where(given.isinf(), given, numbers_of(track.exact))).relative < kSpoiledFrom;
}

std::string percent(double part) { return part < 10 ? text("{:.0f}% of its size", 100 * part) : "many times its size"; }

}  // namespace

OutputResult Judge::check_output(const std::string& name, Track track) {
  OutputResult result{name, describe(track.local)};
  if (!evidence_.dump->contains(name)) {
    report_.failures.push_back(text("output '{}' is missing", name));
    result.reason = "it is missing";
    return result;
  }
  if (track.spoiled_by && report_.notes[*track.spoiled_by].check.op.starts_with("Cast") &&
      differs_only_by_infinities(track)) {
    // The model asks for those infinities.
    track.exact = track.local;
    track.spoiled_by.reset();
    if (rows_.contains(name)) report_.checks[rows_.at(name)].total = report_.checks[rows_.at(name)].local;
  }
  if (track.spoiled_by) harmful_notes_.insert(*track.spoiled_by);
  resolve(result, track);
  if (!result.is_resolved()) result.dump_next = lineage_.worth_dumping(output_origins_.at(name));
  if (!result.error || !report_.culprits.empty() || track.spoiled_by ||
      layout_of(track.local) != layout_of(track.exact))
    return result;

  // These hold for the error that has added up, too.
  if (const auto place = first_lost_number(track.local, track.exact))
    report_.failures.push_back(
        text("output '{}' has lost a number: {}", name, describe_element(track.local, track.exact, *place)));
  if (const auto fixed = fixed_bound(options_, name)) {
    if (const Measurement total = measure(track.local, {.reference = track.exact, .fixed = fixed}); total.wrong > 0)
      report_.failures.push_back(
          text("output '{}' is out of its fixed bound, though no node alone is: {}", name, total.worst_element));
  }
  return result;
}

void Judge::resolve(OutputResult& result, const Track& track) const {
  const auto measured = measurements_.find(result.name);
  if (rows_.contains(result.name)) result.error = report_.checks[rows_.at(result.name)].total;
  if (measured == measurements_.end()) {
    result.reason = result.error ? "it cannot be compared element by element"
                                 : "it is unspecified, or hangs on random numbers or on a value of another shape";
    return;
  }
  result.resolution = 0;
  const auto limit_by = [&](double resolution, const std::string& reason) {
    if (resolution <= result.resolution) return;
    result.resolution = resolution;
    if (!result.is_resolved()) result.reason = reason;
  };
  if (const Tensor numbers = numbers_of(track.local); numbers.numel() > 0 && numbers.isnan().all().item<bool>())
    limit_by(HUGE_VAL, "it is all NaN, in the referee too");
  const double own = measured->second.resolution;
  limit_by(own, text("{} move it by {}",
                     fixed_bound(options_, result.name) ? "its fixed bound lets a fault" : "honest rounding could",
                     percent(own)));
  limit_by(track.blur,
           std::isinf(track.blur)
               ? "it hangs on a value that could not be judged"
               : text("it hangs on near-ties in a value that honest rounding could move by {}", percent(track.blur)));
  // Each value may be within its bound, and the output still be far from the truth.
  if (report_.culprits.empty() && !track.exact.is_none()) {
    const double drift = distance_between(track.local, track.exact).relative;
    limit_by(drift, text("no node is at fault, but their rounding has moved it by {}", percent(drift)));
  }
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

  if (used_.empty()) report_.failures.emplace_back("there is nothing to compare");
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
