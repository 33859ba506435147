#include "toolkit/parity/appeal.h"

#include <algorithm>

#include "support/text.h"

namespace rushlight::parity {
namespace {

using Hear = std::function<Hearing(const Evidence&)>;

// Each takes a walk through the whole graph.
constexpr size_t kMostTriedChoices = 32;
// No one would call a larger error a matter of precision.
constexpr double kMostRoundingError = 0.5;
// A runtime that narrows only its products has far less error than one that narrows every value. But not less than
// this.
constexpr double kLeastShareOfNoise = 0.05;

// How far a report is from a match.
double gravity(const Report& report) {
  double sum = 0;
  for (const Finding& culprit : report.culprits) sum += std::min(culprit.check.local.relative, 1e3) + 1e-12;
  return sum;
}

// Takes each choice that brings the referee nearer to the suspect. Nothing unless that leaves no culprit.
std::optional<Report> with_other_choices(const Hearing& first, Evidence evidence, const Hear& hear) {
  double least = gravity(first.report);
  for (const Choice& choice : first.open_choices | std::views::take(kMostTriedChoices)) {
    evidence.choices.insert(choice);
    Report report = hear(evidence).report;
    if (report.culprits.empty()) return report;
    if (gravity(report) < least) {
      least = gravity(report);
    } else {
      evidence.choices.erase(choice);
    }
  }
  return std::nullopt;
}

// Many a fault is smaller than the noise of bfloat16. So a single node is excused only if another value has shown the
// marks of a short type, and a region also if its error looks like such noise.
void recognize_lower_precision(Hearing& first, Evidence evidence, const Hear& hear) {
  const Format coarsest(at::kBFloat16);
  if (evidence.narrowest && evidence.narrowest->epsilon >= coarsest.epsilon) return;
  std::vector<Finding>& culprits = first.report.culprits;
  const bool has_marks = std::ranges::contains(culprits, Cause::kLowerPrecision, &Finding::cause);
  const auto may_be_rounding = [&](const Finding& culprit) {
    const auto measured = first.measurements.find(culprit.check.value);
    if (culprit.cause != Cause::kWrongResult || measured == first.measurements.end()) return false;
    return has_marks || (culprit.region.size() > 1 && !measured->second.is_rescaled &&
                         culprit.check.local.relative < kMostRoundingError);
  };
  if (std::ranges::none_of(culprits, may_be_rounding)) return;

  evidence.narrowest = coarsest;
  const Hearing second = hear(evidence);
  for (Finding& culprit : culprits | std::views::filter(may_be_rounding)) {
    const auto measured = second.measurements.find(culprit.check.value);
    if (measured == second.measurements.end() || !measured->second.passes()) continue;
    const double noise_of_float16 = measured->second.noise * epsilon_of(at::kHalf) / coarsest.epsilon;
    if (!has_marks && culprit.check.local.relative < kLeastShareOfNoise * noise_of_float16) continue;
    culprit.cause = Cause::kLowerPrecision;
    culprit.detail +=
        text("; {} would explain that",
             culprit.check.local.relative <= 2 * noise_of_float16 ? "float16, TF32 or bfloat16" : "bfloat16");
  }
}

}  // namespace

Report judge_with_appeals(const Graph& graph, const Feeds& feeds, Evidence evidence, const Options& options) {
  const Hear hear = [&](const Evidence& supposed) { return Judge(graph, supposed, options)(feeds); };
  Hearing first = hear(evidence);
  // The allowances for flips and for approximations can hide much. But many a suspect needs neither.
  if (first.report.verdict() == Verdict::kInconclusive) {
    evidence.is_strict = true;
    Report strict = hear(evidence).report;
    return strict.matches() ? strict : first.report;
  }
  if (std::optional<Report> cleared = with_other_choices(first, evidence, hear)) return *std::move(cleared);
  recognize_lower_precision(first, std::move(evidence), hear);
  return std::move(first.report);
}

}  // namespace rushlight::parity
