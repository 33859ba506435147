#pragma once

#include <any>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "rushlight/value.h"

namespace RUSHLIGHT_API rushlight {

/// The serialized ONNX fields that do not affect a run (doc strings, metadata, sharding).
/// They are carried from load to save as they are.
using Annotations = std::string;
using Opsets = std::map<std::string, int64_t>;

struct ValueInfo {
  std::string name;
  Type type;
  Annotations annotations;
};

/// A named constant: an initializer, or the value of a tensor attribute.
struct Constant {
  std::string name;
  Value value;
  Annotations annotations;
};

struct SparseConstant {
  Constant values;
  Constant indices;
  Ints shape;

  Value dense() const;
};

struct Node;

struct Graph {
  std::string name;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::vector<Constant> initializers;
  std::vector<SparseConstant> sparse_initializers;
  std::vector<Node> nodes;
  std::vector<ValueInfo> value_info;
  Annotations annotations;

  /// In a session: a subgraph as it was before fusion, without its large weights. ONNX's inference reads this.
  std::shared_ptr<const Graph> outline;
};

/// In a function's body: the value of an attribute of the call.
struct AttributeReference {
  std::string name;
  int kind = 0;  ///< ONNX's AttributeType.
};

struct Attribute {
  std::variant<int64_t, float, std::string, Constant, SparseConstant, Graph, Type, Ints, Floats, Names,
               std::vector<Constant>, std::vector<SparseConstant>, std::vector<Graph>, std::vector<Type>,
               AttributeReference>
      value;
  Annotations annotations;
};
using Attributes = std::map<std::string, Attribute, std::less<>>;

std::string describe(const Attribute& attribute);

struct Node {
  std::string op_type;
  Names inputs;   ///< An empty name is an omitted input.
  Names outputs;  ///< An empty name is an omitted output.
  Attributes attributes;
  std::string name;
  std::string domain;
  std::string overload;
  Annotations annotations;

  /// The version of `domain` that applies. A session fills it in.
  int64_t opset = 0;
  /// In a session: how many of the last inputs are outer values that the node's subgraphs read.
  /// Each subgraph takes them after its own inputs.
  size_t captures = 0;
  /// In a session: the struct that describes a fused node to later rewrites and to its kernel. No file holds it.
  std::any details;

  /// "Relu", or "ai.onnx.ml:ZipMap" outside the default domain.
  std::string qualified_op() const;
  /// Its name, or else that of its first output.
  const std::string& id() const;
  /// "node 'name' (Relu)". A node with no name goes by its first output.
  std::string label() const;
  bool is(std::string_view standard_op) const { return domain.empty() && op_type == standard_op; }
  bool has_input(size_t index) const { return index < inputs.size() && !inputs[index].empty(); }
  bool has_output(size_t index) const { return index < outputs.size() && !outputs[index].empty(); }

  /// Null if the attribute is absent. Throws if it is of another type.
  template <class T>
  const T* find_attr(std::string_view key) const {
    const auto found = attributes.find(key);
    if (found == attributes.end()) return nullptr;
    if (const T* value = std::get_if<T>(&found->second.value)) return value;
    fail_attribute_type(key, Attribute{T{}});
  }
  /// In a session, nodes already hold the defaults of their ONNX schema.
  template <class T>
  const T& attr(std::string_view key) const {
    const T* value = find_attr<T>(key);
    if (!value) fail_missing_attribute(key);
    return *value;
  }
  template <class T>
  T attr(std::string_view key, T fallback) const {
    const T* value = find_attr<T>(key);
    return value ? *value : std::move(fallback);
  }
  template <class T>
  std::optional<T> optional_attr(std::string_view key) const {
    const T* value = find_attr<T>(key);
    return value ? std::optional<T>(*value) : std::nullopt;
  }
  /// An integer attribute as a truth value; false if absent.
  bool flag(std::string_view key) const { return attr<int64_t>(key, 0) != 0; }
  /// The position of a string attribute's value among `choices`. Throws if it is none of them.
  size_t choice(std::string_view key, std::initializer_list<std::string_view> choices) const;

  /// The graphs among the attributes.
  std::vector<Graph*> subgraphs();
  std::vector<const Graph*> subgraphs() const;

 private:
  [[noreturn]] static void fail_missing_attribute(std::string_view key);
  [[noreturn]] void fail_attribute_type(std::string_view key, const Attribute& wanted) const;
};

/// A model-local function.
struct Function {
  std::string name;
  std::string domain;
  std::string overload;
  Names inputs;
  Names outputs;
  Names attribute_names;  ///< Those without a default.
  Attributes defaults;
  std::vector<Node> nodes;
  Opsets opsets;
  Annotations annotations;
};

struct LoadOptions {
  /// Leaves large embedding tables in the file, where only the rows that are looked up are read. The file must then
  /// stay as it is while the model or a session of it lives.
  bool map_tables = false;
};

/// An ONNX model as plain data: load it, edit it, save it, or compile a Session from it.
struct Model {
  Graph graph;
  std::vector<Function> functions;
  Opsets opsets;  ///< The default domain is "".
  int64_t ir_version = 10;
  std::string producer_name;
  std::string producer_version;
  std::string domain;
  int64_t version = 0;
  std::string doc;
  std::vector<std::pair<std::string, std::string>> metadata;
  Annotations annotations;

  /// The files that it was loaded from: the model's, then those of external data.
  std::vector<std::filesystem::path> files;

  /// By default it reads all weights, so that the files may change afterwards.
  static Model load(const std::filesystem::path& path, const LoadOptions& options = {});
  /// Without `data_folder`, a model with external data is refused.
  static Model from_bytes(std::string_view bytes, const std::optional<std::filesystem::path>& data_folder = {});
  /// Reads ONNX's text syntax.
  static Model parse(const std::string& source);

  /// Writes the file whole or not at all. Above 2 GB the weights go to "<path>.data".
  void save(const std::filesystem::path& path) const;
  std::string to_bytes() const;
};

/// The model's graph with its local functions inlined and each node's opset filled in.
Graph inline_functions(Model model);
/// Calls `visit` on each name of a value in the node or the graph, and in the graphs within.
void for_each_name(Node& node, const std::function<void(std::string&)>& visit);
void for_each_name(Graph& graph, const std::function<void(std::string&)>& visit);
/// Removes the nodes and initializers that no output depends on. Subgraphs must list their captures.
void prune(Graph& graph);

}  // namespace RUSHLIGHT_API rushlight
