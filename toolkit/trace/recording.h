// The state behind a Tracer.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "rushlight/trace.h"

namespace rushlight::trace {

/// A graph that is being recorded: the main one, a subgraph, or a function's body.
struct Scope {
  std::shared_ptr<Scope> outer;
  bool computes = true;
  bool is_function = false;
  Graph graph;
  /// The outer values that it reads. One that has not been computed is absent.
  std::map<std::string, std::optional<Value>> captured;
  bool draws_numbers = false;
};

struct Entry {
  std::shared_ptr<Recording> recording;
  std::weak_ptr<Scope> scope;
  std::string name;
  Type type;
  std::optional<Value> value;
  bool is_constant = false;
  bool is_random = false;
};

class UniqueNames {
 public:
  std::string take(const std::string& wanted);
  bool contains(const std::string& name) const { return taken_.contains(name); }

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int64_t> suffixes_;
};

struct Recording : std::enable_shared_from_this<Recording> {
  explicit Recording(const TracerOptions& given);

  /// Checks that the value may be read here, and notes it as captured by the scopes in between.
  void use(const Traced& value);
  Traced define(const std::string& name, Type type, std::optional<Value> value, bool is_random = false);
  /// A constant becomes an initializer, of `type` if that is given. None for an omitted argument.
  std::optional<Traced> materialize(const Argument& argument, ElementType type = ElementType::kUndefined,
                                    const std::string& name = "constant");
  Traced required(const Argument& argument);
  std::vector<std::optional<Traced>> materialize(const Node& node, const Arguments& arguments);

  /// Records a node and computes it, if all that it reads has values. Without `types`, they are inferred.
  Outputs add(Node node, const std::vector<std::optional<Traced>>& inputs, size_t count,
              const std::vector<Type>* types = nullptr, const std::vector<const Scope*>& bodies = {});
  /// Calls `body` with a new scope as the current one, and makes what it returns the scope's outputs.
  std::shared_ptr<Scope> nested(const std::string& name, bool computes, bool is_function,
                                const std::function<TracedList()>& body);
  /// An input of the current scope.
  Traced parameter(const std::string& name, const Type& type, std::optional<Value> value);
  int64_t version_of(const std::string& domain);

  TracerOptions options;
  Opsets opsets;
  std::shared_ptr<Scope> root = std::make_shared<Scope>();
  std::shared_ptr<Scope> current = root;
  std::vector<Function> functions;
  UniqueNames values;
  UniqueNames nodes;
  UniqueNames function_names;
  /// The names of the weights of inlined models, so that calling one twice stores them once.
  std::unordered_map<const void*, std::string> weights;
  /// The name of each output, and the value that it is.
  std::vector<std::pair<std::string, ValueInfo>> outputs;

  Feeds examples;
  /// In verifying mode: the values of the main graph, each with the step that gave it.
  std::vector<std::pair<std::string, Constant>> eager;
};

/// The type with its rank, but no size.
Type with_free_sizes(Type type);
/// The first argument that is traced. Throws if none is.
Traced traced_among(const Arguments& arguments);
/// The attributes of a node from its settings.
Attributes attributes_for(const Node& node, const Settings& settings);

}  // namespace rushlight::trace
