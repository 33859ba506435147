#include "rushlight/observers.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>

#include "rushlight/device.h"
#include "rushlight/display.h"
#include "support/text.h"

namespace rushlight {
namespace {

std::string describe_inputs(const Node& node, const Call& call) {
  Names inputs;
  for (size_t i = 0; i + node.captures < call.input_count(); ++i) inputs.push_back(describe(call.input(i)));
  return join(inputs);
}

}  // namespace

void TraceWriter::before(const Node& node, const Call& call) {
  if (!node.subgraphs().empty()) write(node, call, "...");
}

void TraceWriter::after(const Node& node, const Call& call) {
  Names outputs;
  for (size_t i = 0; i < call.output_count(); ++i) {
    const std::string range = statistics(call.output(i));
    if (call.wants(i)) outputs.push_back(describe(call.output(i)) + (range.empty() ? "" : " " + range));
  }
  write(node, call, join(outputs, "; "));
}

void TraceWriter::write(const Node& node, const Call& call, const std::string& results) {
  const auto& scopes = call.context().scopes;
  std::string line(2 * scopes.size(), ' ');
  if (const auto iteration = scopes.empty() ? std::nullopt : scopes.back().iteration) line += text("[{}] ", *iteration);
  line += text("{} '{}'", node.qualified_op(), node.id());
  if (!node.attributes.empty()) {
    line += " <" +
            join(node.attributes, " ", [](const auto& entry) { return entry.first + "=" + describe(entry.second); }) +
            ">";
  }
  *out_ << printable(text("{} ({}) -> {}", line, describe_inputs(node, call), results)) << '\n';
}

void Profiler::before(const Node& node, const Call& call) {
  synchronize(call.context().device);
  running_.push_back(events_.size());
  events_.push_back({node.qualified_op(), node.id(), describe_inputs(node, call)});
  events_.back().start = std::chrono::steady_clock::now() - origin_;
}

void Profiler::after(const Node& /*node*/, const Call& call) {
  synchronize(call.context().device);
  Event& event = events_[running_.back()];
  event.duration = std::chrono::steady_clock::now() - origin_ - event.start;
  running_.pop_back();
  if (!running_.empty()) events_[running_.back()].in_children += event.duration;
}

void Profiler::declined(const Node& /*node*/) { events_[running_.back()].has_declined = true; }

std::vector<Profiler::Cost> Profiler::costs() const {
  std::map<std::string, Cost> by_op;
  for (const Event& event : events_) {
    Cost& cost = by_op.try_emplace(event.op, Cost{event.op}).first->second;
    ++cost.calls;
    cost.declines += event.has_declined ? 1 : 0;
    cost.milliseconds += (event.duration - event.in_children).count() / 1000;
  }
  std::vector<Cost> sorted;
  sorted.reserve(by_op.size());
  for (const auto& [op, cost] : by_op) sorted.push_back(cost);
  std::ranges::sort(sorted, std::greater{}, &Cost::milliseconds);
  return sorted;
}

std::string Profiler::chrome_trace() const {
  using Json = nlohmann::json;
  Json events = Json::array();
  for (const Event& event : events_) {
    events.push_back({{"name", event.op},
                      {"ph", "X"},
                      {"pid", 0},
                      {"tid", 0},
                      {"ts", event.start.count()},
                      {"dur", event.duration.count()},
                      {"args", {{"node", event.name}, {"inputs", event.inputs}, {"declined", event.has_declined}}}});
  }
  return Json{{"traceEvents", std::move(events)}}.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace rushlight
