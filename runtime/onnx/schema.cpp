// libonnx's schemas, function bodies and type inference.
#include "rushlight/schema.h"

#include <onnx/defs/schema.h>
#include <onnx/shape_inference/implementation.h>

#include <algorithm>
#include <mutex>
#include <tuple>

#include "runtime/onnx/proto.h"

namespace rushlight {
namespace {

using onnx::OpSchema;

// Inference reads only small constants, such as shapes and axes.
constexpr int64_t kInferredConstantSize = 128;

const OpSchema* onnx_schema(const std::string& domain, const std::string& op_type, int64_t opset) {
  return onnx::OpSchemaRegistry::Schema(op_type, static_cast<int>(std::clamp<int64_t>(opset, 0, INT32_MAX)), domain);
}

std::vector<Schema::Parameter> convert(const std::vector<OpSchema::FormalParameter>& formals) {
  std::vector<Schema::Parameter> parameters;
  for (const auto& formal : formals) {
    Names types;
    for (const std::string* type : formal.GetTypes()) types.push_back(*type);
    std::ranges::sort(types);
    parameters.push_back({formal.GetName(), formal.GetTypeStr(), std::move(types),
                          formal.GetOption() == OpSchema::Optional, formal.GetOption() == OpSchema::Variadic,
                          formal.GetIsHomogeneous()});
  }
  return parameters;
}

Schema convert(const OpSchema& source) {
  Schema schema{.domain = source.domain(),
                .op_type = source.Name(),
                .since = source.since_version(),
                .inputs = convert(source.inputs()),
                .outputs = convert(source.outputs()),
                .has_function_body = source.HasFunction() || source.HasContextDependentFunction()};
  for (const auto& [name, attribute] : source.attributes()) {
    schema.attribute_kinds[name] = onnx::AttributeProto::AttributeType_Name(attribute.type);
    onnx::AttributeProto value = attribute.default_value;
    if (value.type() != onnx::AttributeProto::UNDEFINED) schema.defaults[name] = from_proto(value, {});
  }
  return schema;
}

const Schema::Parameter* parameter_at(const std::vector<Schema::Parameter>& parameters, size_t index) {
  if (index < parameters.size()) return &parameters[index];
  return !parameters.empty() && parameters.back().variadic ? &parameters.back() : nullptr;
}

// Makes a prepared graph look as a file's would, without its declared types: captures become outer names again.
void restore_for_inference(Graph& graph, std::unordered_map<std::string, int>& opsets) {
  for (ValueInfo& output : graph.outputs) output.type = {};
  for (Node& node : graph.nodes) {
    opsets[node.domain] = static_cast<int>(node.opset);
    for (Graph* subgraph : node.subgraphs()) {
      subgraph->inputs.resize(subgraph->inputs.size() - node.captures);
      for (ValueInfo& input : subgraph->inputs) input.type.shape.reset();
      restore_for_inference(*subgraph, opsets);
    }
    node.inputs.resize(node.inputs.size() - node.captures);
  }
}

}  // namespace

const Schema::Parameter* Schema::input(size_t index) const { return parameter_at(inputs, index); }
const Schema::Parameter* Schema::output(size_t index) const { return parameter_at(outputs, index); }

const Schema* find_schema(const std::string& domain, const std::string& op_type, int64_t opset) {
  static std::mutex mutex;
  static std::unordered_map<const OpSchema*, Schema> converted;
  const std::scoped_lock lock(mutex);
  const OpSchema* source = onnx_schema(domain, op_type, opset);
  if (!source) return nullptr;
  const auto found = converted.find(source);
  return &(found == converted.end() ? converted.emplace(source, convert(*source)).first : found)->second;
}

void apply_schema(Node& node) {
  const Schema* schema = find_schema(node);
  if (!schema) return;
  require(node.inputs.empty() || schema->input(node.inputs.size() - 1), "it has {} inputs, but takes at most {}",
          node.inputs.size(), schema->inputs.size());
  require(node.outputs.empty() || schema->output(node.outputs.size() - 1), "it has {} outputs, but gives at most {}",
          node.outputs.size(), schema->outputs.size());
  for (size_t i = 0; i < schema->inputs.size(); ++i) {
    const Schema::Parameter& input = schema->inputs[i];
    require(input.optional || !input.homogeneous || node.has_input(i), "input '{}' is required", input.name);
  }
  for (size_t i = schema->inputs.size(); i < node.inputs.size(); ++i)
    require(node.has_input(i) || !schema->input(i)->homogeneous, "input {} cannot be omitted", i);
  for (const auto& [key, attribute] : node.attributes) {
    const bool has_graph =
        std::holds_alternative<Graph>(attribute.value) || std::holds_alternative<std::vector<Graph>>(attribute.value);
    const auto kind = schema->attribute_kinds.find(key);
    require(!has_graph || (kind != schema->attribute_kinds.end() && kind->second == "GRAPH"),
            "attribute '{}' cannot be a graph", key);
  }
  node.attributes.insert(schema->defaults.begin(), schema->defaults.end());
}

std::vector<const Schema*> all_schemas() {
  std::vector<const Schema*> schemas;
  for (const OpSchema& source : onnx::OpSchemaRegistry::get_all_schemas_with_history()) {
    schemas.push_back(find_schema(source.domain(), source.Name(), source.since_version()));
  }
  std::ranges::sort(schemas, {},
                    [](const Schema* schema) { return std::tie(schema->domain, schema->op_type, schema->since); });
  return schemas;
}

std::optional<int64_t> newest_opset(const std::string& domain) {
  const auto& ranges = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map();
  const auto found = ranges.find(domain);
  return found == ranges.end() ? std::nullopt : std::optional<int64_t>(found->second.second);
}

Function schema_function(const Node& node, std::span<const Type> input_types) {
  const OpSchema* schema = onnx_schema(node.domain, node.op_type, node.opset);
  require(schema != nullptr, "the standard does not define this operator");
  const auto opset = static_cast<int>(node.opset);
  onnx::FunctionProto body;
  if (schema->HasContextDependentFunction()) {
    onnx::NodeProto proto;
    to_proto(node, proto);
    std::vector<onnx::TypeProto> types(input_types.size());
    for (size_t i = 0; i < types.size(); ++i) to_proto(input_types[i], types[i]);
    require(schema->BuildContextDependentFunction(onnx::FunctionBodyBuildContextImpl(proto, types), body, opset),
            "the standard does not define it for these inputs and attributes");
  } else {
    const onnx::FunctionProto* fixed = schema->GetFunction(opset);
    require(fixed != nullptr, "the standard gives it no function body at opset {}", opset);
    body = *fixed;
  }
  return from_proto(body, {});
}

std::shared_ptr<const Graph> outline_of(const Graph& graph) {
  if (graph.outline) return graph.outline;
  auto outline = std::make_shared<Graph>(graph);
  std::erase_if(outline->initializers, [&](const Constant& initializer) {
    const bool is_large = initializer.value.is_tensor() && initializer.value.tensor().numel() > kInferredConstantSize;
    if (is_large) outline->value_info.push_back({initializer.name, Type::of(initializer.value)});
    return is_large;
  });
  for (Node& node : outline->nodes) {
    for (Graph* subgraph : node.subgraphs()) *subgraph = Graph(*outline_of(*subgraph));
  }
  return outline;
}

std::vector<Type> infer_output_types(const Graph& graph, std::span<const Type> input_types) {
  Graph copy = graph;
  for (size_t i = 0; i < copy.inputs.size(); ++i) copy.inputs[i].type = input_types[i];
  std::erase_if(copy.inputs, [](const ValueInfo& input) { return input.name.empty(); });
  std::unordered_map<std::string, int> opsets;
  restore_for_inference(copy, opsets);
  const std::vector<ValueInfo> outputs = std::exchange(copy.outputs, {});
  onnx::GraphProto proto;
  to_proto(copy, proto);
  onnx::shape_inference::InferShapes(&proto, opsets, onnx::OpSchemaRegistry::Instance(),
                                     onnx::ShapeInferenceOptions(false, 0, true));

  std::unordered_map<std::string, Type> known;
  for (const ValueInfo& input : copy.inputs) known[input.name] = input.type;
  for (const Constant& initializer : copy.initializers) known[initializer.name] = Type::of(initializer.value);
  for (const auto& info : proto.value_info()) known[info.name()] = from_proto(info.type());
  std::vector<Type> types;
  types.reserve(outputs.size());
  for (const ValueInfo& output : outputs) types.push_back(known[output.name]);
  return types;
}

}  // namespace rushlight
