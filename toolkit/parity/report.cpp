// A report as text, as JSON and as a page.
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "rushlight/display.h"
#include "rushlight/parity.h"
#include "support/text.h"

namespace rushlight::parity {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kShownFindings = 3;
constexpr size_t kShownNames = 8;
// An error of more units in the last place is not a matter of last places.
constexpr double kMostShownUlps = 1e3;

std::string dumped(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// JSON has no infinity.
double finite(double number) { return std::isfinite(number) ? number : DBL_MAX; }

Json json_of(const Distance& distance) {
  return {{"absolute", finite(distance.absolute)},
          {"relative", finite(distance.relative)},
          {"ulps", finite(distance.ulps)},
          {"cosine", distance.cosine}};
}

Json json_of(const Check& check) {
  return {{"node", check.node},
          {"op", check.op},
          {"output", check.value},
          {"type", check.type},
          {"local", json_of(check.local)},
          {"inherited", finite(check.inherited)},
          {"total", json_of(check.total)},
          {"excess", finite(check.excess)},
          {"worst_element", check.worst_element}};
}

Json json_of(const Finding& finding) {
  Json json = json_of(finding.check);
  json.update({{"cause", name_of(finding.cause)},
               {"detail", finding.detail},
               {"opset", finding.opset},
               {"attributes", finding.attributes},
               {"region", finding.region},
               {"dump_next", finding.dump_next},
               {"producers", finding.producers},
               {"consumers", finding.consumers},
               {"histogram", finding.histogram}});
  if (!finding.runner.empty()) json["runner"] = finding.runner;
  return json;
}

Json json_of(const OutputResult& result) {
  return {{"name", result.name},
          {"type", result.type},
          {"error", result.error ? json_of(*result.error) : Json()},
          {"resolution", finite(result.resolution)},
          {"reason", result.reason},
          {"dump_next", result.dump_next}};
}

template <class Item>
Json json_of(const std::vector<Item>& items) {
  Json list = Json::array();
  for (const Item& item : items) list.push_back(json_of(item));
  return list;
}

std::string spell(const Distance& distance) {
  if (!std::isfinite(distance.absolute)) return "not finite";
  const std::string ulps =
      distance.ulps <= kMostShownUlps ? text(", {:.4g} ULP", std::ceil(10 * distance.ulps) / 10) : "";
  return text("absolute {:.2g}, relative {:.2g}{}, cosine {:.7g}", distance.absolute, distance.relative, ulps,
              distance.cosine);
}

std::string quoted(const Names& names) {
  const std::string shown =
      join(names | std::views::take(kShownNames), ", ", [](const std::string& name) { return "'" + name + "'"; });
  return names.size() > kShownNames ? text("{} and {} more", shown, names.size() - kShownNames) : shown;
}

std::string headline(const Finding& finding) {
  const Check& check = finding.check;
  return text("{} in {} '{}'{}{}", name_of(finding.cause), check.op, check.node,
              check.value == check.node ? "" : text(", output '{}'", check.value),
              finding.runner.empty() ? "" : text(", runner '{}'", finding.runner));
}

void describe_culprit(const Finding& culprit, Names& lines) {
  lines.push_back("  " + culprit.detail);
  lines.push_back(
      text("  opset {}{}{}", culprit.opset, culprit.attributes.empty() ? "" : ", ", join(culprit.attributes, " ")));
  if (culprit.cause <= Cause::kLowerPrecision && !culprit.check.worst_element.empty() &&
      std::isfinite(culprit.check.local.absolute)) {
    lines.push_back("  local error: " + spell(culprit.check.local));
    lines.push_back(text("  inherited error: relative {:.2g}", culprit.check.inherited));
  }
  if (!culprit.check.worst_element.empty()) lines.push_back("  worst element: " + culprit.check.worst_element);
  if (culprit.region.size() > 1)
    lines.push_back(text("  it may be any of {} nodes since the last known values: {}", culprit.region.size(),
                         quoted(culprit.region)));
  if (!culprit.dump_next.empty()) lines.push_back("  dump next: " + quoted(culprit.dump_next));
}

void describe_outputs(const Report& report, Names& lines) {
  std::vector<OutputResult> results = report.results;
  std::ranges::stable_sort(results, std::greater{}, [](const OutputResult& result) {
    return std::pair(!result.is_resolved(), result.error ? result.error->relative : 0);
  });
  const auto resolution = [](double part) { return std::isfinite(part) ? text("{:.2g}", part) : "none"; };
  for (const OutputResult& result : results | std::views::take(kShownFindings)) {
    lines.push_back(result.error ? text("output '{}' against float64: {}; resolution {}", result.name,
                                        spell(*result.error), resolution(result.resolution))
                                 : text("output '{}' was not judged", result.name));
    if (result.is_resolved() || report.verdict() == Verdict::kMismatch) continue;
    lines.push_back("  " + result.reason);
    if (!result.dump_next.empty()) lines.push_back("  dump next: " + quoted(result.dump_next));
  }
  if (results.size() <= kShownFindings) return;
  const auto coarsest =
      std::ranges::max_element(results.begin() + kShownFindings, results.end(), {}, &OutputResult::resolution);
  lines.push_back(text("and {} more outputs, whose coarsest resolution is {}", results.size() - kShownFindings,
                       resolution(coarsest->resolution)));
}

}  // namespace

std::string_view name_of(Verdict verdict) {
  static constexpr auto kNames = std::to_array<std::string_view>({"match", "inconclusive", "mismatch"});
  return kNames[static_cast<size_t>(verdict)];
}

Verdict Report::verdict() const {
  if (!culprits.empty() || !failures.empty()) return Verdict::kMismatch;
  return std::ranges::all_of(results, &OutputResult::is_resolved) ? Verdict::kMatch : Verdict::kInconclusive;
}

std::string_view name_of(Cause cause) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"wrong result", "lower precision", "overflow", "first NaN", "shape", "dtype",
                                       "amplified rounding", "near-tie", "random"});
  return kNames[static_cast<size_t>(cause)];
}

std::string Report::explain() const {
  Names lines{text("{}: {} value{} checked", name_of(verdict()), values_checked, values_checked == 1 ? "" : "s")};
  if (!subject.suspect.empty()) lines.push_back("suspect: " + subject.suspect);
  for (const std::string& failure : failures | std::views::take(kShownNames)) lines.push_back("failure: " + failure);
  for (const Finding& culprit : culprits | std::views::take(kShownFindings)) {
    lines.push_back("culprit: " + headline(culprit));
    describe_culprit(culprit, lines);
  }
  if (culprits.size() > kShownFindings) lines.push_back(text("and {} more culprits", culprits.size() - kShownFindings));

  describe_outputs(*this, lines);
  if (const auto closest = std::ranges::max_element(checks, {}, &Check::excess);
      matches() && closest != checks.end() && closest->excess > 0)
    lines.push_back(text("closest call: '{}' at {:.2g} of its bound, where {}", closest->value, closest->excess,
                         closest->worst_element));

  for (const Finding& note : notes | std::views::take(kShownFindings))
    lines.push_back(text("note: {}: {}", headline(note), note.detail));
  if (notes.size() > kShownFindings) lines.push_back(text("and {} more notes", notes.size() - kShownFindings));
  for (const std::string& remark : remarks | std::views::take(kShownNames)) lines.push_back("note: " + remark);
  if (keep_float32) lines.push_back("keep in float32 (verified by a rerun): node_block_list=" + dumped(*keep_float32));
  if (reproducer) lines.push_back(text("reproducer '{}': {}", reproducer->folder.string(), reproducer->detail));
  lines.push_back("rule: " + rule);
  return join(lines, "\n", printable);
}

std::string Report::to_json() const {
  Json resolution = Json::object();
  for (const OutputResult& result : results) resolution[result.name] = finite(result.resolution);
  Json json{{"verdict", name_of(verdict())},    {"model", subject.model},
            {"suspect", subject.suspect},       {"command", subject.command},
            {"resolution", resolution},         {"outputs", json_of(results)},
            {"values_checked", values_checked}, {"rule", rule},
            {"culprits", json_of(culprits)},    {"failures", failures},
            {"notes", json_of(notes)},          {"remarks", remarks}};
  if (keep_float32) json["keep_float32"] = *keep_float32;
  if (reproducer) {
    const Json shows_fault = reproducer->shows_fault ? Json(*reproducer->shows_fault) : Json();
    json["reproducer"] = {
        {"folder", reproducer->folder.string()}, {"shows_fault", shows_fault}, {"detail", reproducer->detail}};
  }
  json["values"] = json_of(checks);
  return dumped(json);
}

std::string Report::to_html() const {
  constexpr std::string_view kPlace = "REPORT_AS_JSON";
  std::string page =
#include "report_page.inc"
      ;
  // Without '<', no name can end the script element that holds the data. The page shows names only as text.
  std::string data;
  for (const char letter : to_json()) data += letter == '<' ? "\\u003c" : std::string(1, letter);
  return page.replace(page.find(kPlace), kPlace.size(), data);
}

std::ostream& operator<<(std::ostream& out, const Report& report) { return out << report.explain(); }

}  // namespace rushlight::parity
