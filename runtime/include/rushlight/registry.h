#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "rushlight/kernel.h"

namespace RUSHLIGHT_API rushlight {

class Registry;
// These three are in rewrite.h.
class GraphView;
struct KnownShape;
struct Rule;

/// A rewrite of a whole graph, for what no single node decides. Passes run in order after the last stage,
/// and each is shown the graph as it was before the first.
using Pass = std::function<void(Graph&, const GraphView&)>;

/// What is certain of the shape of a node's output. It may throw for a node that cannot run.
using ShapeInference = std::function<KnownShape(const Node&, size_t output, const GraphView&)>;

/// What plans are compiled for. Operators with subgraphs pass it on to their own plans.
struct Target {
  const Registry* registry = nullptr;
  PlanKind plan = PlanKind::kPlain;
  at::Device device = at::kCPU;
  Precision precision = Precision::kModel;
  /// Under Precision::kFloat16, the nodes that are not rounded. May be null.
  std::shared_ptr<const std::set<std::string>> keep_float32;
};

/// How values of a type that ATen lacks kernels for pass through a kernel written for ordinary types.
enum class Carry : uint8_t {
  kNothing = 0,
  /// As signed integers of the same width; strings as their ranks. For moving data and for wrapping arithmetic.
  kBits = 1,
  /// As kBits, but unsigned integers keep their order instead of their bits.
  kOrder = 2,
  /// float16 and bfloat16 as float, so that the result is rounded once.
  kHalfAsFloat = 4,
  /// Integers as double; the result is truncated.
  kIntegerAsDouble = 8,
};

constexpr Carry operator|(Carry a, Carry b) {
  return static_cast<Carry>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

/// Where an operator runs in a session on an accelerator. Its inputs are brought there first.
enum class Placement : uint8_t {
  kDevice,        ///< On the device, unless all inputs are on the host or one has a type that no device holds.
  kDeviceIfReal,  ///< The same, but on the host if the first input is not of a floating-point type.
  kHost,
  kAnywhere,  ///< The kernel takes its inputs wherever they are.
};

/// What decides an operator's results. The fast plan folds and caches by it.
enum class Dependence : uint8_t {
  kInputShapes,  ///< The shapes of the inputs decide the outputs.
  kInputs,       ///< The inputs decide the outputs, and their shapes and host inputs decide the shapes.
  kInputValues,  ///< The inputs decide the outputs, and any element may decide a shape.
  kUnknown,      ///< Random, or not known: the node runs every time.
};

/// Does what a node's kernel does and returns true, or declines: it returns false and has done nothing.
using Attempt = std::function<bool(Call&)>;

/// A faster kernel for an operator, which the fast plan tries first where the first input has this element type.
struct Tuning {
  ElementType type = ElementType::kFloat;
  /// It gives an empty function for a node or a target that it does not serve.
  std::function<Attempt(const Node&, const Target&)> build;
};

/// One behaviour of an operator: a function from a node to its kernel, called once at load.
struct Operator {
  std::function<Kernel(const Node&, const Target&)> build;
  Dependence dependence = Dependence::kUnknown;
  Carry carried = Carry::kNothing;
  size_t carried_input = 0;
  bool rewrites_subgraphs = true;
  Placement placement = Placement::kDevice;
  /// The element type of an output, for rewrites. It is needed only where no schema settles it.
  std::function<ElementType(const Node&, size_t output, const GraphView&)> output_type;
  /// If it is absent, rewrites know nothing of the outputs' shapes.
  ShapeInference output_shape;
  /// Rewrites know what only a built-in operator means, and leave the nodes of any other as they are.
  bool is_built_in = false;
  /// The attributes that it takes beyond those of its ONNX schema. If this is absent too, it takes any.
  std::optional<Names> attributes;
  std::vector<Tuning> tunings;

  Operator& depends_on(Dependence what) {
    dependence = what;
    return *this;
  }
  Operator& carry(Carry modes, size_t input = 0) {
    carried = modes;
    carried_input = input;
    return *this;
  }
  Operator& runs_on(Placement where) {
    placement = where;
    return *this;
  }
  /// Rewrites leave the node's subgraphs as they are.
  Operator& keep_subgraphs() {
    rewrites_subgraphs = false;
    return *this;
  }
};

/// The operators and rewrites that sessions are compiled with.
class Registry {
 public:
  Registry();
  Registry(const Registry&);
  Registry(Registry&&) noexcept;
  Registry& operator=(const Registry&);
  Registry& operator=(Registry&&) noexcept;
  ~Registry();

  /// Registers "Op" or "domain:Op" from opset `since` up to its next registration. `definition` is a
  /// function of `(const Node&)` or `(const Node&, const Target&)` that returns a Kernel, or the kernel itself.
  /// Operators of the ONNX standard start as Dependence::kInputs, all others as kUnknown.
  template <class Definition>
  Operator& add(const std::string& name, int64_t since, Definition definition) {
    Operator& entry = insert(name, since);
    if constexpr (std::is_invocable_r_v<Kernel, Definition, const Node&, const Target&>) {
      entry.build = std::move(definition);
    } else if constexpr (std::is_invocable_r_v<Kernel, Definition, const Node&>) {
      entry.build = [definition](const Node& node, const Target&) { return definition(node); };
    } else {
      entry.build = always(std::move(definition));
    }
    return entry;
  }
  void add(Rule rule);
  void add(Pass pass) { passes_.push_back(std::move(pass)); }

  /// Gives each registration of an operator so far a faster kernel.
  void tune(const std::string& name, const Tuning& tuning);

  /// Gives each registration of an operator so far this `Operator::output_shape`.
  void set_output_shape(const std::string& name, const ShapeInference& infer);

  /// Marks all operators and rules so far as built in.
  void seal();
  /// Gives each registration of an operator these `Operator::attributes`.
  void set_attributes(const std::string& name, const Names& attributes);

  /// Adds the operators of a shared library that defines `rushlight_add_operators`.
  void load_library(const std::filesystem::path& path);

  /// The node's operator: a registered one, or else the function body in its schema. Null if it has neither.
  const Operator* find(const Node& node) const;
  /// Whether the node's operator is one that a user has added, or put in the place of a built-in one.
  bool is_users(const Node& node) const {
    const Operator* op = find(node);
    return op && !op->is_built_in;
  }
  const std::vector<Rule>& rules() const { return rules_; }
  const std::vector<Pass>& passes() const { return passes_; }

  struct Listing {
    std::string domain;
    std::string op_type;
    int64_t since = 0;
    bool by_function_body = false;
  };
  /// Every operator that can run, sorted by domain and name.
  std::vector<Listing> list() const;

 private:
  Operator& insert(const std::string& name, int64_t since);
  static std::function<Kernel(const Node&, const Target&)> always(Kernel kernel);

  std::map<std::string, std::map<int64_t, Operator>> operators_;
  std::vector<Rule> rules_;
  std::vector<Pass> passes_;
};

/// All built-in operators and rewrites. Copy it to add your own.
const Registry& standard_registry();

}  // namespace RUSHLIGHT_API rushlight

/// What a library of operators defines.
extern "C" RUSHLIGHT_API void rushlight_add_operators(rushlight::Registry& registry);
