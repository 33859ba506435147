// Every version of every standard operator, in every type that its schema allows.
#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <set>
#include <sstream>

#include "rushlight/device.h"
#include "rushlight/plan.h"
#include "rushlight/schema.h"
#include "tests/ops/samples.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using Binding = std::map<std::string, std::string>;  // From type variables to types such as "seq(tensor(float))".

std::string inside(const std::string& type) {
  return type.substr(type.find('(') + 1, type.rfind(')') - type.find('(') - 1);
}
std::string element_name(const std::string& type) { return type.contains('(') ? element_name(inside(type)) : type; }
ElementType element_of(const std::string& type) {
  return element_type_from_name(element_name(type)).value_or(ElementType::kUndefined);
}

Value as_element(const Tensor& numbers, ElementType type) {
  if (type != ElementType::kString) return convert(numbers, dtype_of(type));
  return Strings{numbers.sizes().vec(), Names(static_cast<size_t>(numbers.numel()), "1")};
}

Value make_value(const std::string& word, const std::string& type) {
  if (word == "-") return {};
  if (type.starts_with("optional")) return make_value(word, inside(type));
  if (type.starts_with("seq")) return Sequence{{make_value(word, inside(type)), make_value(word, inside(type))}};
  if (type.starts_with("map")) {
    const std::string both = inside(type);
    return Map{make_value("[1]", both.substr(0, both.find(','))),
               make_value("[1]", both.substr(both.find_first_not_of(", ", both.find(','))))};
  }
  if (!word.contains('x')) return as_element(floats(word).tensor(), element_of(type));
  std::string list = word;
  std::ranges::replace(list, 'x', ',');
  return as_element(at::ones(to_ints(ints("[" + list + "]").tensor())), element_of(type));
}

std::vector<Sample> samples_for(const Schema& schema) {
  std::vector<Sample> found;
  for (const Sample& sample : samples()) {
    if (sample.op_type != schema.op_type || sample.since > schema.since) continue;
    if (!found.empty() && found[0].since < sample.since) found.clear();
    found.push_back(sample);
  }
  if (!found.empty()) return found;
  Sample plain{schema.op_type};
  for (const Schema::Parameter& input : schema.inputs) plain.inputs += input.optional ? "" : "2x2 ";
  return {plain};
}

// Where an attribute chooses the type of the first output, sets it. Returns whether it did.
bool choose_output_type(Node& node, const Schema& schema, const std::string& type) {
  static const std::map<std::string, std::string> kKeys{{"Bernoulli", "dtype"},
                                                        {"BitCast", "to"},
                                                        {"BlackmanWindow", "output_datatype"},
                                                        {"Cast", "to"},
                                                        {"Constant", "value"},
                                                        {"ConstantOfShape", "value"},
                                                        {"DequantizeLinear", "output_dtype"},
                                                        {"DequantizePacked", "output_dtype"},
                                                        {"EyeLike", "dtype"},
                                                        {"HammingWindow", "output_datatype"},
                                                        {"HannWindow", "output_datatype"},
                                                        {"MelWeightMatrix", "output_datatype"},
                                                        {"Multinomial", "dtype"},
                                                        {"Pack", "output_type"},
                                                        {"RandomNormal", "dtype"},
                                                        {"RandomNormalLike", "dtype"},
                                                        {"RandomUniform", "dtype"},
                                                        {"RandomUniformLike", "dtype"}};
  const auto key = kKeys.find(node.op_type);
  if (key == kKeys.end() || (node.is("DequantizeLinear") && schema.since < 23)) return false;
  Attribute& attribute = node.attributes[key->second] = {static_cast<int64_t>(element_of(type))};
  if (key->second == "value") attribute = {Constant{.value = make_value("[1]", type)}};
  if (node.is("Cast") && schema.since == 1) attribute = {element_name(type)};
  return true;
}

// These read from the device, as docs/cuda.md says. Other operators must not, unless they run on the host.
const std::set<std::string> kWaiting{
    "Compress", "If",     "Loop",       "MaxRoiPool",    "NonZero",        "RoiAlign",
    "Scan",     "Unique", "SequenceAt", "SequenceErase", "SequenceInsert", "SplitToSequence"};

// Runs a model of one node with its inputs on the device, but for those that it is known to read on the host.
Values run_without_waiting(const Model& model, Values inputs, at::Device device) {
  const Session session(model, {.plan = PlanKind::kPlain, .device = device});
  if (device.is_cpu()) return run(session, inputs);
  const Node node = plain_graph(model).nodes.at(0);
  const Positions on_host = build_kernel(node, {.registry = &standard_registry()}).host_inputs();
  const auto is_held = [](const Value& value) {
    const Values items = value.is_sequence() ? value.sequence().items : Values{value};
    return std::ranges::all_of(items,
                               [](const Value& item) { return item.is_none() || device_holds(item.element_type()); });
  };
  bool may_wait =
      kWaiting.contains(node.op_type) || !host_nodes(model).empty() || !std::ranges::all_of(inputs, is_held);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!on_host.has(i)) inputs[i] = move_to(device, inputs[i]);
    may_wait |=
        on_host.has(i) && inputs[i].is_tensor() && inputs[i].tensor().is_floating_point();  // A session moves those.
  }
  WaitCounter counter;
  const Values outputs = run(session, inputs, {.observer = &counter});
  may_wait |= !std::ranges::all_of(outputs, is_held);
  require(may_wait || counter.waits == 0, "it waits for the device");
  return outputs;
}

// What is wrong with running the sample in these types; empty if nothing is.
std::string try_sample(const Schema& schema, const Sample& sample, const Binding& types, at::Device device) {
  Values inputs;
  std::istringstream words(sample.inputs);
  for (std::string word; words >> word;)
    inputs.push_back(make_value(word, types.at(schema.input(inputs.size())->type_variable)));
  const std::string& output_type = types.at(schema.outputs[0].type_variable);
  const bool captures = schema.op_type == "If";
  if (captures) inputs.push_back(make_value("2x2", output_type));
  const std::string name = (schema.domain.empty() ? "" : schema.domain + ".") + schema.op_type;
  Model model = node_model(sample.attributes.empty() ? name : text("{} <{}>", name, sample.attributes), schema.since,
                           inputs, sample.outputs);
  Node& node = model.graph.nodes[0];
  if (captures) node.inputs.pop_back();
  const bool is_chosen = choose_output_type(node, schema, output_type);
  if (output_type == schema.outputs[0].allowed_types.back() || element_name(output_type) == "float")
    keep_as_seed(model, inputs);
  try {
    const Values outputs = run_without_waiting(model, inputs, device);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Schema::Parameter& output = *schema.output(i);
      const bool is_bound =
          std::ranges::contains(schema.inputs, output.type_variable, &Schema::Parameter::type_variable);
      const bool is_settled = is_bound || output.allowed_types.size() == 1 || (is_chosen && i == 0);
      const std::string& type = types.at(output.type_variable);
      if (is_settled && type.starts_with("tensor") && outputs[i].element_type() != element_of(type))
        return text("output {} is {}", i, describe(outputs[i]));
    }
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// The variable has the type. The others have the same element type where they may, and else float or int64.
Binding bind(const Schema& schema, const std::string& variable, const std::string& type) {
  Binding types;
  for (const auto* parameters : {&schema.inputs, &schema.outputs}) {
    for (const Schema::Parameter& parameter : *parameters) {
      const Names& allowed = parameter.allowed_types;
      const bool follows =
          schema.op_type == "BitCast" || schema.op_type.starts_with("Sequence") || schema.op_type == "RMSNormalization";
      std::string& chosen = types[parameter.type_variable] = allowed[0];
      for (const std::string& element :
           {std::string("int64"), std::string("float"), follows ? element_name(type) : ""}) {
        for (const std::string& candidate : {"seq(tensor(" + element + "))", "tensor(" + element + ")"}) {
          if (std::ranges::contains(allowed, candidate)) chosen = candidate;
        }
      }
    }
  }
  types[variable] = type;
  return types;
}

TEST_CASE("Every operator version has a kernel, which takes every allowed type", "[coverage]") {
  const at::Device device = GENERATE(at::Device(at::kCPU), test_device());
  size_t tried = 0;
  for (const Schema* schema : all_schemas()) {
    if (schema->op_type == "ImageDecoder" && !decodes_images()) continue;
    CAPTURE(schema->op_type, schema->since, device);
    CHECK(standard_registry().find({.op_type = schema->op_type, .domain = schema->domain, .opset = schema->since}) !=
          nullptr);
    if (schema->op_type == "Gradient") continue;  // It needs a graph around it, and has a test of its own.
    std::set<std::pair<std::string, std::string>> choices;
    for (const auto* parameters : {&schema->inputs, &schema->outputs}) {
      for (const Schema::Parameter& parameter : *parameters) {
        for (const std::string& type : parameter.allowed_types) choices.emplace(parameter.type_variable, type);
      }
    }
    Names refusals;
    for (const auto& [variable, type] : choices) {
      std::string problem = "no sample";
      for (const Sample& sample : samples_for(*schema)) {
        if (!problem.empty()) problem = try_sample(*schema, sample, bind(*schema, variable, type), device);
      }
      if (!problem.empty()) refusals.push_back(text("{} = {}: {}", variable, type, problem));
      ++tried;
    }
    CAPTURE(refusals);
    CHECK(refusals.empty());
  }
  CHECK(tried > 5000);
}

}  // namespace
}  // namespace rushlight::test
