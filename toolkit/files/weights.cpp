#include "rushlight/weights.h"

#include <algorithm>
#include <set>

#include "support/text.h"

namespace rushlight {
namespace {

using Visit = std::function<void(Graph& owner, Constant& initializer, const std::string& unique_name)>;

void for_each_weight(Model& model, const Visit& visit) {
  std::set<std::string> taken;
  for_each_name(model.graph, [&](const std::string& name) { taken.insert(name); });
  const std::function<void(Graph&, const std::string&)> walk = [&](Graph& graph, const std::string& path) {
    for (Constant& initializer : graph.initializers) {
      if (!initializer.value.is_tensor() || !is_real(initializer.value.tensor().scalar_type())) continue;
      std::string name = path + initializer.name;
      while (!path.empty() && !taken.insert(name).second) name += '_';
      visit(graph, initializer, name);
    }
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      for (auto& [key, attribute] : graph.nodes[i].attributes) {
        if (auto* inner = std::get_if<Graph>(&attribute.value))
          walk(*inner, text("{}{}_{}/{}/", path, graph.nodes[i].op_type, i, key));
      }
    }
  };
  walk(model.graph, "");
}

// The inputs of a node from this one on are settings.
size_t first_setting(const Node& node) {
  static const std::map<std::string, size_t> kFirst{
      {"BatchNormalization", 3}, {"Clip", 1},  {"DequantizeLinear", 1}, {"Dropout", 1}, {"Pad", 1}, {"Pow", 1},
      {"QuantizeLinear", 1},     {"Range", 0}, {"Resize", 1},           {"Upsample", 1}};
  const auto found = kFirst.find(node.op_type);
  return found == kFirst.end() ? SIZE_MAX : found->second;
}

void collect_settings(const Graph& graph, std::set<std::string>& settings) {
  for (const Node& node : graph.nodes | std::views::reverse) {
    // Exporters write equal tensors once, and copy them.
    const bool feeds_a_setting = node.is("Identity") && node.has_output(0) && settings.contains(node.outputs[0]);
    for (size_t i = feeds_a_setting ? 0 : first_setting(node); i < node.inputs.size(); ++i)
      settings.insert(node.inputs[i]);
    for (const Graph* inner : node.subgraphs()) collect_settings(*inner, settings);
  }
}

}  // namespace

std::vector<Weight> weights_of(const Model& model) {
  std::set<std::string> settings;
  collect_settings(model.graph, settings);
  std::vector<Weight> weights;
  Model copy = model;
  for_each_weight(copy, [&](Graph&, const Constant& initializer, const std::string& name) {
    weights.push_back({name, initializer.value.tensor(), !settings.contains(initializer.name)});
  });
  return weights;
}

Model with_weights_as_inputs(Model model) {
  std::vector<ValueInfo> inputs;
  std::set<Graph*> owners;
  std::set<std::string> names;
  for_each_weight(model, [&](Graph& owner, const Constant& initializer, const std::string& name) {
    inputs.push_back({*names.insert(name).first, Type::of(initializer.value)});
    owners.insert(&owner);
    if (const std::string old_name = initializer.name; old_name != name)
      for_each_name(owner, [&](std::string& other) { other = other == old_name ? name : other; });
  });
  for (Graph* owner : owners) {
    std::erase_if(owner->initializers, [&](const Constant& initializer) { return names.contains(initializer.name); });
    std::erase_if(owner->inputs, [&](const ValueInfo& input) { return names.contains(input.name); });
  }
  model.graph.inputs.insert(model.graph.inputs.end(), inputs.begin(), inputs.end());
  return model;
}

Model with_weights(Model model, const Feeds& values) {
  for_each_weight(model, [&](Graph&, Constant& initializer, const std::string& name) {
    const auto found = values.find(name);
    if (found == values.end()) return;
    require(found->second.shape() == initializer.value.shape(), "weight '{}' is {}, but got {}", name,
            describe(initializer.value), describe(found->second));
    initializer.value =
        convert(found->second.tensor().detach().cpu(), initializer.value.tensor().scalar_type()).clone();
  });
  return model;
}

}  // namespace rushlight
