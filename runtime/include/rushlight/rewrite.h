#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rushlight/registry.h"

namespace RUSHLIGHT_API rushlight {

/// What is certain of a tensor's shape before any run.
struct KnownShape {
  /// Stands for a size that is not known.
  static constexpr int64_t kFree = -1;

  /// Absent if not even the rank is known.
  std::optional<at::DimVector> sizes;

  std::optional<int64_t> rank() const { return sizes ? std::optional(std::ssize(*sizes)) : std::nullopt; }
  /// A negative axis counts from the back. kFree also if there is no such axis.
  int64_t size(int64_t axis) const {
    const int64_t count = rank().value_or(0);
    return sizes && axis >= -count && axis < count ? (*sizes)[static_cast<size_t>((axis + count) % count)] : kFree;
  }
};

/// What a rule may ask about the graph above the node that it is offered.
class GraphView {
 public:
  virtual ~GraphView() = default;

  virtual const Target& target() const = 0;
  /// Null for an input or a constant, and for a built-in rule also if the node's operator is a user's.
  virtual const Node* producer(const std::string& value) const = 0;
  /// Null unless the value is known at load.
  virtual const Value* constant(const std::string& value) const = 0;
  /// How many node inputs and graph outputs name the value.
  virtual size_t uses(const std::string& value) const = 0;
  /// kUndefined if it is not known. Around subgraphs it rests on what the file declares, so kernels check it.
  virtual ElementType element_type(const std::string& value) const = 0;
  /// It follows from the constants, and from the declarations of the model's inputs, which every run checks.
  virtual const KnownShape& shape(const std::string& value) const = 0;
  /// A name that no value has yet.
  virtual std::string fresh_name(const std::string& hint) const = 0;

  const Tensor* constant_tensor(const std::string& value) const {
    const Value* found = constant(value);
    return found && found->is_tensor() ? &found->tensor() : nullptr;
  }
  /// The producer of a value that has one reader, if it is the operator `qualified_op`.
  const Node* sole_producer(const std::string& value, std::string_view qualified_op) const {
    const Node* node = producer(value);
    return node && uses(value) == 1 && node->qualified_op() == qualified_op ? node : nullptr;
  }
};

/// What takes the place of one node. It must define each of that node's outputs that is read.
struct Patch {
  std::vector<Node> nodes;
  std::vector<Constant> constants;
  /// Readers of the first name read the second instead.
  std::vector<std::pair<std::string, std::string>> aliases;

  static Patch replace_with(Node node) { return {.nodes = {std::move(node)}}; }
  static Patch alias(const std::string& from, const std::string& to) { return {.aliases = {{from, to}}}; }
};

/// Each stage is one pass over the graph. The plain plan runs only the first.
enum class Stage : uint8_t { kRequired, kSimplify, kWiden, kNarrow, kRecognize, kLower, kFuse };

/// A rewrite. It is offered the last node of its pattern and changes nothing itself: the driver
/// applies the patch, and removes the nodes that are left without a reader.
struct Rule {
  std::string name;
  Stage stage = Stage::kSimplify;
  Names on;  ///< Qualified operator names; empty for every node.
  std::function<std::optional<Patch>(const Node&, const GraphView&)> propose;
  /// Such a rule neither matches nor writes a node of a user's operator.
  bool is_built_in = false;
};

}  // namespace RUSHLIGHT_API rushlight
