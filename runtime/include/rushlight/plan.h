#pragma once

#include <memory>
#include <span>
#include <vector>

#include "rushlight/registry.h"

namespace RUSHLIGHT_API rushlight {

/// A graph compiled to a flat list of kernels over numbered slots. Immutable; copies share it.
class Plan {
 public:
  /// `graph` is one that a session has prepared, such as a subgraph of the node that an operator is given.
  /// With `cache_shapes`, values that only the input shapes decide are computed once for each set of shapes.
  Plan(Graph graph, const Target& target, bool cache_shapes = false);

  size_t input_count() const;
  size_t output_count() const;
  /// The nodes in the order in which they run, without their weights.
  std::vector<const Node*> nodes() const;

  std::vector<Value> run(std::vector<Value> inputs, Context& context) const;

  struct Program;

 private:
  std::shared_ptr<const Program> program_;
};

/// The graph that the plain plan runs: functions inlined, defaults filled in, captured values listed, nodes in order.
Graph plain_graph(Model model, const Registry& registry = standard_registry());
/// Lets the subgraphs of such a graph's node read outer values by name again, as they do in a file.
void make_captures_implicit(Node& node);

/// What a kernel throws when the message already names the node of the model, so that the executor adds nothing.
class LocatedError : public Error {
 public:
  using Error::Error;
};

/// The kernel of a single node of a prepared graph.
Kernel build_kernel(const Node& node, const Target& target);
/// Runs a kernel outside any plan.
std::vector<Value> run_kernel(const Kernel& kernel, std::vector<Value> inputs, size_t output_count, Context& context);

}  // namespace RUSHLIGHT_API rushlight
