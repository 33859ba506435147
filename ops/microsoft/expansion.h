// Operators that are defined as a few standard ones. The plain plan runs those as one node. The fast plan
// puts them in its place, where they are packed and fused like any others.
#pragma once

#include "ops/common.h"

#include "rushlight/rewrite.h"

namespace rushlight::ops::microsoft {

inline const std::string kDomain = "com.microsoft:";

/// The nodes that one node stands for. Values are names, and an empty name is an omitted one.
class Expansion {
 public:
  Expansion(const Node& expanded, std::function<std::string()> fresh_name)
      : node(expanded), fresh_name_(std::move(fresh_name)) {}

  std::string input(size_t index) const { return node.has_input(index) ? node.inputs[index] : ""; }
  /// Adds a node of "Op" at a recent opset, or of "domain:Op", and gives its outputs.
  Names apply(const std::string& op, Names inputs, Attributes attributes, size_t outputs);
  std::string operator()(const std::string& op, Names inputs, Attributes attributes = {}) {
    return apply(op, std::move(inputs), std::move(attributes), 1)[0];
  }
  std::string constant(Value value);
  /// x + term, or x if the term is omitted.
  std::string plus(const std::string& x, const std::string& term) {
    return term.empty() ? x : (*this)("Add", {x, term});
  }
  /// A number in the type of `like`.
  std::string number(float value, const std::string& like) {
    return (*this)("CastLike", {constant(at::scalar_tensor(value, at::kFloat)), like});
  }
  /// Those of the node's attributes that it has.
  Attributes attributes(std::initializer_list<std::string> keys) const;
  /// Makes `value` the node's output, if the node has that output.
  void output(size_t index, const std::string& value);

  const Node& node;
  Patch patch;

 private:
  std::function<std::string()> fresh_name_;
};

/// Refuses an input beyond those that are read: this domain has no schemas here, and gains inputs without new versions.
void check_input_count(const Node& node);

/// Gives the kernel floats in place of float16 or bfloat16 inputs, and rounds its float outputs once, but for
/// `statistics`.
Kernel in_float(Kernel kernel, Positions statistics = {});

/// Registers "com.microsoft:<name>".
void add_expanded(Registry& ops, const std::string& name, void (*expand)(Expansion&));

/// Registers a kernel whose outputs have the type of the input `like`.
template <class Definition>
Operator& add_kernel(Registry& ops, const std::string& qualified_name, Definition definition, size_t like = 0) {
  Operator& op = ops.add(qualified_name, 1, std::move(definition)).depends_on(Dependence::kInputs);
  op.build = [build = std::move(op.build)](const Node& node, const Target& target) {
    check_input_count(node);
    return build(node, target);
  };
  op.output_type = [like](const Node& node, size_t, const GraphView& graph) {
    return node.has_input(like) ? graph.element_type(node.inputs[like]) : ElementType::kUndefined;
  };
  return op;
}

inline Attribute integer(int64_t value) { return {value}; }

}  // namespace rushlight::ops::microsoft
