#include <algorithm>
#include <map>
#include <set>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

struct Census {
  std::map<std::string, int64_t> operators;
  int64_t weights = 0;
  int64_t weight_bits = 0;

  void add(const Constant& constant) {
    const int64_t count = element_count(constant.value.shape());
    weights += count;
    if (constant.value.is_tensor()) weight_bits += count * bit_width(constant.value.tensor().scalar_type());
  }

  void add(const Node& node) {
    ++operators[node.qualified_op()];
    for (const auto& [key, attribute] : node.attributes) {
      if (const auto* constant = std::get_if<Constant>(&attribute.value)) add(*constant);
    }
    for (const Graph* graph : node.subgraphs()) add(*graph);
  }

  void add(const Graph& graph) {
    for (const Constant& initializer : graph.initializers) add(initializer);
    for (const SparseConstant& sparse : graph.sparse_initializers) add(sparse.values);
    for (const Node& node : graph.nodes) add(node);
  }
};

Json list_values(const std::vector<ValueInfo>& values) {
  Json list = Json::array();
  for (const ValueInfo& value : values) list.push_back({{"name", value.name}, {"type", describe(value.type)}});
  return list;
}

// A fused node's subgraph holds the nodes that it stands for.
Json describe_step(const Node& node) {
  Json step{
      {"op", node.qualified_op()}, {"outputs", node.outputs}, {"attributes", Json::object()}, {"nodes", Json::array()}};
  for (const auto& [key, attribute] : node.attributes) {
    if (!std::holds_alternative<Graph>(attribute.value)) step["attributes"][key] = describe(attribute);
  }
  for (const Graph* graph : node.subgraphs()) {
    for (const Node& inner : graph->nodes) step["nodes"].push_back(describe_step(inner));
  }
  return step;
}

Json survey(Model model, const Arguments& arguments) {
  Census census;
  census.add(model.graph);
  for (const Function& function : model.functions) {
    for (const Node& node : function.nodes) census.add(node);
  }
  std::set<std::string> initialized;
  for (const Constant& initializer : model.graph.initializers) initialized.insert(initializer.name);
  std::vector<ValueInfo> inputs = model.graph.inputs;
  const size_t defaults =
      std::erase_if(inputs, [&](const ValueInfo& input) { return initialized.contains(input.name); });

  Json report{{"producer", model.producer_name + " " + model.producer_version},
              {"ir_version", model.ir_version},
              {"opsets", Json::object()},
              {"inputs", list_values(inputs)},
              {"inputs_with_defaults", defaults},
              {"outputs", list_values(model.graph.outputs)},
              {"functions", model.functions.size()},
              {"weights", census.weights},
              {"weight_bytes", (census.weight_bits + 7) / 8},
              {"operators", census.operators},
              {"unsupported", unsupported_operators(model, *arguments.session.registry)}};
  for (const auto& [domain, version] : model.opsets) report["opsets"][domain.empty() ? "ai.onnx" : domain] = version;
  if (!arguments.session.device.is_cpu() && report["unsupported"].empty())
    report["on_host"] = host_nodes(model, *arguments.session.registry);
  if (arguments.shows_plan && report["unsupported"].empty()) {
    const Session session(std::move(model), arguments.session);
    report["plan"] = Json::array();
    for (const Node* node : session.nodes()) report["plan"].push_back(describe_step(*node));
  }
  return report;
}

std::string str(const Json& json) { return json.is_string() ? json.get<std::string>() : json.dump(); }

void print_steps(const Json& steps, size_t depth) {
  for (const Json& step : steps) {
    const std::string attributes =
        join(step["attributes"].items(), " ", [](const auto& item) { return item.key() + "=" + str(item.value()); });
    print_line(text("{}{} = {}{}", std::string(2 * depth, ' '), join(step["outputs"], ", ", str), str(step["op"]),
                    attributes.empty() ? "" : " <" + attributes + ">"));
    print_steps(step["nodes"], depth + 1);
  }
}

void print_report(const Json& report) {
  print_line(text("producer  {} (IR version {})", str(report["producer"]), str(report["ir_version"])));
  print_line("opsets    " + join(report["opsets"].items(), ", ",
                                 [](const auto& item) { return item.key() + " " + str(item.value()); }));
  print_line(text("weights   {} in {:.3g} MB", str(report["weights"]), report["weight_bytes"].get<double>() / 1e6));
  if (report["functions"] != 0) print_line("functions " + str(report["functions"]));
  for (const std::string key : {"inputs", "outputs"}) {
    print_line(key);
    for (const Json& value : report[key]) print_line(text("  {}: {}", str(value["name"]), str(value["type"])));
    if (key == "inputs" && report["inputs_with_defaults"] != 0)
      print_line(text("  and {} with a default", str(report["inputs_with_defaults"])));
  }
  print_line("operators");
  std::multimap<int64_t, std::string, std::greater<>> by_count;
  for (const auto& [op, count] : report["operators"].items()) by_count.emplace(count, op);
  for (const auto& [count, op] : by_count) print_line(text("  {:>5} {}", count, op));
  print_line(report["unsupported"].empty() ? "every operator is supported" : "unsupported");
  for (const Json& line : report["unsupported"]) print_line("  " + str(line));
  if (report.contains("on_host")) {
    print_line(report["on_host"].empty() ? "only shape arithmetic is known to run on the host"
                                         : "on the host, besides shape arithmetic");
    for (const Json& line : report["on_host"]) print_line("  " + str(line));
  }
  if (!report.contains("plan")) return;
  print_line(text("plan of {} steps", report["plan"].size()));
  print_steps(report["plan"], 1);
}

}  // namespace

ExitStatus inspect_command(const Arguments& arguments) {
  const Json report = survey(Model::load(arguments.model), arguments);
  arguments.json ? print_json(report) : print_report(report);
  return kDone;
}

}  // namespace rushlight::cli
