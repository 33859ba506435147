// Following If, Loop and Scan node by node. The suspect's values decide which way they go.
#include <ATen/ATen.h>

#include <algorithm>

#include "rushlight/carrier.h"
#include "support/text.h"
#include "toolkit/parity/judge.h"

namespace rushlight::parity {
namespace {

// A track from others, by a function that moves elements.
Track combine(const Tracks& parts, const std::function<Tensor(const Tensors&)>& function) {
  const auto apply = [&](const auto& pick) -> Value {
    Values values;
    for (const Track& part : parts) values.push_back(pick(part));
    const auto is_alike = [&](const Value& value) { return describe(value) == describe(values[0]); };
    if (values[0].element_type() == ElementType::kUndefined || !std::ranges::all_of(values, is_alike)) return {};
    const Carrier carrier(Carry::kBits, values);
    Tensors tensors;
    for (const Value& value : values) tensors.push_back(carrier.encode(value));
    return carrier.decode(function(tensors));
  };
  Track result{apply([](const Track& part) { return widen_to_float64(part.exact); }),
               apply([](const Track& part) { return part.local; })};
  result.is_unknown = result.local.is_none();
  bool has_samples = false;
  for (const Track& part : parts) {
    has_samples |= !part.samples.empty();
    result.inherit(part);
  }
  for (size_t i = 0; has_samples && i < kSamples; ++i) {
    const Value sample = apply([i](const Track& part) { return part.sample(i); });
    result.samples.push_back(sample.is_none() ? result.local : sample);
  }
  return result;
}

Track stacked(const Tracks& parts, int64_t axis) {
  return combine(parts, [axis](const Tensors& tensors) { return at::stack(tensors, axis); });
}

Track certain(const Value& value) { return {value, value}; }
bool is_true(const Track& condition) { return to_int(condition.local.tensor()) != 0; }

void collect_defined(const Graph& graph, std::unordered_set<std::string>& names) {
  for (const Node& node : graph.nodes) names.insert(node.outputs.begin(), node.outputs.end());
}

std::string without_iterations(std::string name) {
  for (size_t last = name.find_last_not_of("0123456789"); last < name.size() - 1 && name[last] == '@';
       last = name.find_last_not_of("0123456789"))
    name.resize(last);
  return name;
}

}  // namespace

void Judge::find_inner_values() {
  std::unordered_set<std::string> defined;
  collect_defined(graph_, defined);
  const std::function<void(const Graph&)> find_ambiguous = [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      std::unordered_set<std::string> own;  // Only one branch of an If runs, so the two may share names.
      for (const Graph* inner : node.subgraphs()) collect_defined(*inner, own);
      for (const std::string& name : own) {
        if (!defined.insert(name).second) ambiguous_.insert(name);
      }
      for (const Graph* inner : node.subgraphs()) find_ambiguous(*inner);
    }
  };
  find_ambiguous(graph_);

  std::unordered_set<std::string> dumped;
  for (const std::string& name : evidence_.dump->names()) dumped.insert(without_iterations(name));
  const std::function<bool(const Graph&)> has_dumped = [&](const Graph& graph) {
    bool found = false;
    for (const Node& node : graph.nodes) {
      for (const Graph* inner : node.subgraphs()) {
        if (has_dumped(*inner)) entered_.insert(&node);
      }
      found |= entered_.contains(&node) || std::ranges::any_of(node.outputs, [&](const std::string& name) {
                 return dumped.contains(name) && !ambiguous_.contains(name);
               });
    }
    return found;
  };
  has_dumped(graph_);
}

std::optional<Tracks> Judge::descend(const Node& node, const Tracks& inputs, const std::string& suffix) {
  if (!entered_.contains(&node) || std::ranges::any_of(inputs, &Track::is_unknown)) return std::nullopt;
  if (node.is("If"))
    return walk_body(node.attr<Graph>(is_true(inputs[0]) ? "then_branch" : "else_branch"), {}, node, inputs, suffix);
  if (node.is("Loop") && node.inputs.size() - node.captures >= 2) return walk_loop(node, inputs, suffix);
  return node.is("Scan") && node.opset >= 9 ? walk_scan(node, inputs, suffix) : std::nullopt;
}

Tracks Judge::walk_body(const Graph& body, Tracks arguments, const Node& owner, const Tracks& inputs,
                        const std::string& suffix) {
  arguments.insert(arguments.end(), inputs.end() - static_cast<ptrdiff_t>(owner.captures), inputs.end());
  const size_t mark = lineage_.size();
  ++depth_;
  Tracks results = walk(body, std::move(arguments), suffix);
  --depth_;
  lineage_.forget_from(mark);
  return results;
}

std::optional<Tracks> Judge::walk_loop(const Node& node, const Tracks& inputs, const std::string& suffix) {
  const auto& body = node.attr<Graph>("body");
  const int64_t limit = node.has_input(0) ? to_int(inputs[0].local.tensor()) : INT64_MAX;
  // The condition, then the states.
  Tracks carried(inputs.begin() + 1, inputs.end() - static_cast<ptrdiff_t>(node.captures));
  if (!node.has_input(1)) carried[0] = certain(at::scalar_tensor(true, at::kBool));
  std::vector<Tracks> scanned(body.outputs.size() - carried.size());
  int64_t trips = 0;
  for (; trips < limit && is_true(carried[0]); ++trips) {
    const size_t count = carried.size();
    carried.insert(carried.begin(), certain(int_scalar(trips)));
    carried = walk_body(body, std::move(carried), node, inputs, text("{}@{}", suffix, trips));
    if (carried[0].is_unknown) return std::nullopt;
    for (size_t i = 0; i < scanned.size(); ++i) scanned[i].push_back(carried[count + i]);
    carried.resize(count);
  }
  if (trips == 0) return std::nullopt;
  carried.erase(carried.begin());
  for (const Tracks& parts : scanned) carried.push_back(stacked(parts, 0));
  return carried;
}

std::optional<Tracks> Judge::walk_scan(const Node& node, const Tracks& inputs, const std::string& suffix) {
  const auto& body = node.attr<Graph>("body");
  const auto count = static_cast<size_t>(node.attr<int64_t>("num_scan_inputs"));
  const size_t states = inputs.size() - node.captures - count;
  const auto item = [&](std::string_view key, size_t index) {
    const Ints* list = node.find_attr<Ints>(key);
    return list ? list->at(index) : 0;
  };
  const auto length_of = [&](size_t index) {
    const at::IntArrayRef shape = inputs[states + index].local.shape();
    const int64_t axis = item("scan_input_axes", index);
    const int64_t position = axis < 0 ? axis + std::ssize(shape) : axis;
    return position >= 0 && position < std::ssize(shape) ? shape[static_cast<size_t>(position)] : 0;
  };
  const int64_t length = length_of(0);
  for (size_t i = 0; i < count; ++i) {
    const Track& input = inputs[states + i];
    if (length_of(i) != length || length == 0 || input.is_fragile || layout_of(input.exact) != layout_of(input.local))
      return std::nullopt;
  }
  Tracks carried(inputs.begin(), inputs.begin() + static_cast<ptrdiff_t>(states));
  std::vector<Tracks> scanned(body.outputs.size() - states);
  Tracks sources(inputs.begin() + static_cast<ptrdiff_t>(states),
                 inputs.begin() + static_cast<ptrdiff_t>(states + count));
  for (Track& source : sources) source.exact = widen_to_float64(source.exact);
  for (int64_t step = 0; step < length; ++step) {
    for (size_t i = 0; i < count; ++i) {
      const int64_t position = item("scan_input_directions", i) != 0 ? length - 1 - step : step;
      carried.push_back(
          combine({sources[i]}, [&](const Tensors& x) { return x[0].select(item("scan_input_axes", i), position); }));
    }
    carried = walk_body(body, std::move(carried), node, inputs, text("{}@{}", suffix, step));
    for (size_t i = 0; i < scanned.size(); ++i) scanned[i].push_back(carried[states + i]);
    carried.resize(states);
  }
  for (size_t i = 0; i < scanned.size(); ++i) {
    if (item("scan_output_directions", i) != 0) std::ranges::reverse(scanned[i]);
    carried.push_back(stacked(scanned[i], item("scan_output_axes", i)));
  }
  return carried;
}

}  // namespace rushlight::parity
