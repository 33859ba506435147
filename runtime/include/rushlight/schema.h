#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rushlight/model.h"

namespace RUSHLIGHT_API rushlight {

/// What the ONNX standard says about one version of an operator.
struct Schema {
  struct Parameter {
    std::string name;
    std::string type_variable;  ///< Parameters that share it have one type.
    Names allowed_types;        ///< Such as "tensor(float)".
    bool optional = false;
    bool variadic = false;
    bool homogeneous = true;
  };

  std::string domain;
  std::string op_type;
  int64_t since = 0;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
  Attributes defaults;
  /// Each attribute that it takes, with ONNX's name for its kind, such as "FLOAT" or "INTS".
  std::map<std::string, std::string> attribute_kinds;
  bool has_function_body = false;

  /// The parameter that takes an argument at `index`; null past the last one.
  const Parameter* input(size_t index) const;
  const Parameter* output(size_t index) const;
};

/// The version that applies at `opset`; null if the standard has none.
const Schema* find_schema(const std::string& domain, const std::string& op_type, int64_t opset);
inline const Schema* find_schema(const Node& node) { return find_schema(node.domain, node.op_type, node.opset); }
/// Checks the number of inputs and outputs, and fills in default attributes. A node with no schema is left alone.
void apply_schema(Node& node);
/// Every version of every operator, sorted.
std::vector<const Schema*> all_schemas();
/// The newest opset of a standard domain.
std::optional<int64_t> newest_opset(const std::string& domain);

/// The standard's definition of `node` in terms of other operators, for inputs of these types.
Function schema_function(const Node& node, std::span<const Type> input_types);
/// A session's subgraph in standard operators, with large weights reduced to their types.
std::shared_ptr<const Graph> outline_of(const Graph& graph);
/// The output types of such an outline by ONNX's inference, which sees no declared type.
std::vector<Type> infer_output_types(const Graph& graph, std::span<const Type> input_types);
/// The graph of a model without functions, rewritten for another version of the default domain.
Graph convert_opset(Graph graph, const Opsets& opsets, int64_t version);

}  // namespace RUSHLIGHT_API rushlight
