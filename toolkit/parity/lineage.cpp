#include "toolkit/parity/lineage.h"

#include <algorithm>
#include <set>

#include "rushlight/files.h"
#include "rushlight/plan.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight::parity {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSuggestedValues = 7;

// A part of a graph, with a way to get the values at its edge.
struct Excerpt {
  struct Source {
    std::string name;
    std::function<Value()> read;
    bool is_weight;
  };
  std::vector<Source> sources;
  std::vector<Node> nodes;
  std::string output;
  const Registry* registry;

  void save(const fs::path& folder) const {
    require(!fs::exists(folder / "model.onnx") && !fs::exists(folder / "test_data_set_0"),
            "'{}' already holds a case, which will not be overwritten", folder.string());
    Model model{.graph = {.name = "reproducer", .outputs = {{output}}, .nodes = nodes}, .producer_name = "rushlight"};
    Feeds feeds;
    for (const Source& source : sources) {
      const Value value = source.read();
      if (source.is_weight) {
        model.graph.initializers.push_back({source.name, value});
      } else {
        model.graph.inputs.push_back({source.name, Type::of(feeds[source.name] = value)});
      }
    }
    for (Node& node : model.graph.nodes) restore(node, model.opsets);
    model.opsets.try_emplace("", 21);
    const auto run = [&](Precision precision) {
      return Session(model, {.plan = PlanKind::kPlain, .precision = precision, .registry = registry}).run(feeds)[0];
    };
    const Value expected = converted_like(run(Precision::kFloat64), run(Precision::kModel));
    model.graph.outputs[0].type = Type::of(expected);

    const fs::path data = folder / "test_data_set_0";
    fs::create_directories(data);
    for (size_t i = 0; const ValueInfo& input : model.graph.inputs)
      save_proto_value(data / text("input_{}.pb", i++), {input.name, feeds[input.name]});
    save_proto_value(data / "output_0.pb", {output, expected});
    model.save(folder / "model.onnx");
  }

  static void restore(Node& node, Opsets& opsets) {
    make_captures_implicit(node);
    opsets.emplace(node.domain, node.opset);
    for (Graph* graph : node.subgraphs()) {
      for (Node& inner : graph->nodes) restore(inner, opsets);
    }
  }
};

}  // namespace

size_t Lineage::add_known(std::string name, std::function<Value()> read, bool is_weight) {
  origins_.push_back({.name = std::move(name), .read = std::move(read), .is_weight = is_weight});
  return origins_.size() - 1;
}

size_t Lineage::add_computed(std::string name, const Node& node, std::vector<size_t> inputs) {
  const bool is_weight = std::ranges::all_of(inputs, [&](size_t input) { return origins_[input].is_weight; });
  origins_.push_back({std::move(name), &node, std::move(inputs), {}, is_weight});
  return origins_.size() - 1;
}

std::vector<size_t> Lineage::ancestors(size_t value) const {
  std::set<size_t> found{value};
  for (std::vector<size_t> open{value}; !open.empty();) {
    const Origin& origin = origins_[open.back()];
    open.pop_back();
    std::ranges::copy_if(origin.inputs, std::back_inserter(open),
                         [&](size_t input) { return found.insert(input).second; });
  }
  return {found.begin(), found.end()};
}

void Lineage::mark_uncertain(size_t value, std::vector<Choice> choices) {
  origins_[value].is_uncertain = true;
  origins_[value].choices = std::move(choices);
}

Names Lineage::worth_dumping(size_t value) const {
  Names between;
  Names uncertain;
  for (const size_t number : ancestors(value)) {
    const Origin& origin = origins_[number];
    if (!origin.node || number == value) continue;
    if (origin.is_uncertain) uncertain.push_back(origin.name);
    if (!origin.is_uncertain && !origin.is_weight) between.push_back(origin.name);
  }
  Names chosen;
  for (const Names* names : {&uncertain, &between}) {
    const size_t count = std::min(names->size(), kSuggestedValues - chosen.size());
    for (size_t i = 1; i <= count; ++i) chosen.push_back((*names)[i * (names->size() + 1) / (count + 1) - 1]);
  }
  return chosen;
}

std::vector<Choice> Lineage::choices_above(size_t value) const {
  std::vector<Choice> choices;
  for (const size_t number : ancestors(value)) {
    if (number != value) std::ranges::copy(origins_[number].choices, std::back_inserter(choices));
  }
  return choices;
}

void Lineage::describe(size_t value, Finding& finding, const Registry* reproduce_with) const {
  Excerpt excerpt{.output = origins_[value].name, .registry = reproduce_with};
  std::set<const Node*> seen;
  std::set<std::string> computed;
  const std::vector<size_t> numbers = ancestors(value);
  for (const size_t number : numbers) {
    const Origin& origin = origins_[number];
    if (!origin.node) continue;
    if (!seen.insert(origin.node).second) continue;
    if (number == value || !origin.is_weight) finding.region.push_back(origin.node->id());
    computed.insert(origin.node->outputs.begin(), origin.node->outputs.end());
    if (reproduce_with) excerpt.nodes.push_back(*origin.node);
  }
  for (const size_t number : numbers) {
    const Origin& origin = origins_[number];
    if (!origin.node && !origin.name.empty() && computed.insert(origin.name).second)
      excerpt.sources.push_back({origin.name, origin.read, origin.is_weight});
  }
  finding.dump_next = worth_dumping(value);
  if (reproduce_with)
    finding.save_reproducer = [excerpt = std::move(excerpt)](const fs::path& folder) { excerpt.save(folder); };
}

}  // namespace rushlight::parity
