#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "runtime/graph/prepare.h"
#include "rushlight/schema.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Renames = std::unordered_map<std::string, std::string>;

// Replaces each reference by the call's attribute or the function's default; with neither, it is unset.
void bind_attributes(Node& node, const Attributes& given, const Attributes& defaults) {
  for (Graph* graph : node.subgraphs()) {
    for (Node& inner : graph->nodes) bind_attributes(inner, given, defaults);
  }
  for (auto entry = node.attributes.begin(); entry != node.attributes.end();) {
    if (const auto* reference = std::get_if<AttributeReference>(&entry->second.value)) {
      const Attributes& source = given.contains(reference->name) ? given : defaults;
      const auto found = source.find(reference->name);
      if (found == source.end()) {
        entry = node.attributes.erase(entry);
        continue;
      }
      entry->second = found->second;
    }
    ++entry;
  }
}

void assign_opsets(std::vector<Node>& nodes, const Opsets& own, const Opsets& inherited) {
  for (Node& node : nodes) {
    if (const auto found = own.find(node.domain); found != own.end()) {
      node.opset = found->second;
    } else if (const auto outer = inherited.find(node.domain); outer != inherited.end()) {
      node.opset = outer->second;
    } else if (node.opset == 0) {
      node.opset = newest_opset(node.domain).value_or(1);  // Real files omit imports.
    }
    for (Graph* graph : node.subgraphs()) assign_opsets(graph->nodes, own, inherited);
  }
}

class Inliner {
 public:
  explicit Inliner(Model& model) {
    for (Function& function : model.functions) {
      assign_opsets(function.nodes, function.opsets, model.opsets);
      functions_[{function.domain, function.name, function.overload}] = &function;
    }
    for_each_name(model.graph, [&](const std::string& name) { taken_.insert(name); });
    expanded_size(model.graph.nodes, 0);
  }

  void expand(std::vector<Node>& nodes, size_t depth = 0) {
    require(depth <= kMaxNesting, "subgraphs and function calls nest more than {} deep", kMaxNesting);
    std::vector<Node> expanded;
    for (Node& node : nodes) {
      for (Graph* graph : node.subgraphs()) expand(graph->nodes, depth + 1);
      const auto found = functions_.find({node.domain, node.op_type, node.overload});
      if (found == functions_.end()) {
        expanded.push_back(std::move(node));
        continue;
      }
      const Function* function = found->second;
      std::vector<Node> body = in_context([&] { return node.label(); }, [&] { return instantiate(*function, node); });
      expand(body, depth + 1);
      std::ranges::move(body, std::back_inserter(expanded));
    }
    nodes = std::move(expanded);
  }

 private:
  // Counts before anything is copied, so that a model past the limit is refused at once.
  size_t expanded_size(const std::vector<Node>& nodes, size_t depth) {
    require(depth <= kMaxNesting, "subgraphs and function calls nest more than {} deep", kMaxNesting);
    size_t size = 0;
    for (const Node& node : nodes) {
      size += 1;
      for (const Graph* graph : node.subgraphs()) size += expanded_size(graph->nodes, depth + 1);
      if (const auto found = functions_.find({node.domain, node.op_type, node.overload}); found != functions_.end()) {
        if (sizes_.try_emplace(found->second).second) {
          const size_t measured = expanded_size(found->second->nodes, depth + 1);
          sizes_[found->second] = measured;
        }
        require(sizes_[found->second].has_value(), "function '{}' calls itself", node.qualified_op());
        size += *sizes_[found->second];
      }
      require(size <= kMaxInlinedNodes, "local functions expand to more than {} nodes", kMaxInlinedNodes);
    }
    return size;
  }

  std::vector<Node> instantiate(const Function& function, const Node& call) {
    require(call.inputs.size() <= function.inputs.size() && call.outputs.size() <= function.outputs.size(),
            "the function takes {} inputs and gives {} outputs", function.inputs.size(), function.outputs.size());

    // Graphs that are passed as attributes escape the count above.
    copied_ += function.nodes.size();
    require(copied_ <= kMaxInlinedNodes, "local functions expand to more than {} nodes", kMaxInlinedNodes);

    Renames renames{{"", ""}};
    for (size_t i = 0; i < function.inputs.size(); ++i) {
      renames[function.inputs[i]] = call.has_input(i) ? call.inputs[i] : "";
    }
    const std::string prefix = (call.name.empty() ? function.name : call.name) + "/";
    std::vector<Node> copies;  // For an output that is also an input or an earlier output.
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      if (!call.has_output(i)) continue;
      const auto [entry, is_new] = renames.emplace(function.outputs[i], call.outputs[i]);
      if (!is_new) copies.push_back({"Identity", {entry->second}, {call.outputs[i]}});
    }
    assign_opsets(copies, {}, {});

    std::vector<Node> body = function.nodes;
    for (Node& node : body) {
      for_each_name(node, [&](std::string& name) {
        const auto [entry, is_new] = renames.try_emplace(name);
        if (is_new) entry->second = unique(prefix + name);
        name = entry->second;
      });
      bind_attributes(node, call.attributes, function.defaults);
      node.name = prefix + (node.name.empty() ? node.op_type : node.name);
    }
    std::ranges::move(copies, std::back_inserter(body));
    return body;
  }

  std::string unique(const std::string& wanted) {
    std::string name = wanted;
    while (!taken_.insert(name).second) name = text("{}_{}", wanted, ++suffix_);
    return name;
  }

  std::map<std::tuple<std::string, std::string, std::string>, const Function*> functions_;
  std::unordered_map<const Function*, std::optional<size_t>> sizes_;  // Absent while it is being measured.
  std::unordered_set<std::string> taken_;
  size_t suffix_ = 0;
  size_t copied_ = 0;
};

}  // namespace

Graph inline_functions(Model model) {
  assign_opsets(model.graph.nodes, model.opsets, {});
  if (!model.functions.empty()) Inliner(model).expand(model.graph.nodes);
  return std::move(model.graph);
}

}  // namespace rushlight
