// Judging what another runtime computed, node by node, against the model in float64. See docs/parity.md.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rushlight/session.h"

namespace RUSHLIGHT_API rushlight {
namespace parity {

/// Values that a runtime computed, by name. One from iteration 3 of a Loop or Scan is called "name@3".
class Dump {
 public:
  Dump(Feeds values);
  /// A .npz file, a folder of .pb files, or Polygraphy's JSON. The first two are read as their values are needed.
  /// A value without a name of its own (output_K.pb, arr_K) is the model's output K.
  static Dump load(const std::filesystem::path& path, const Model& model);

  Names names() const;
  bool contains(const std::string& name) const { return readers_.contains(name); }
  /// A .pb file does not say what kind of value it holds, so `like` must.
  Value read(const std::string& name, const Type& like) const { return readers_.at(name)(like); }

 private:
  std::map<std::string, std::function<Value(const Type&)>> readers_;
};

/// rushlight under other options, and perhaps on another version of the model, whose values are paired by name.
struct Variant {
  SessionOptions options;
  std::optional<Model> model;
};

/// Any runtime: it gives the outputs of a model in order. It is given versions with intermediate values as outputs.
using Runtime = std::function<std::vector<Value>(const Model&, const Feeds&)>;
/// A shell command that is run with three more arguments: a model, a folder of inputs, and one for the outputs.
Runtime command_runtime(std::string command, std::stop_token stop = {});

using Suspect = std::variant<Dump, Variant, Runtime>;

struct Options {
  /// Fixed bounds, `atol + rtol * |expected|`, by the name of a value; "" stands for all. Others get derived bounds.
  std::map<std::string, double> atol;
  std::map<std::string, double> rtol;
  const Registry* registry = &standard_registry();
  std::stop_token stop;
};

/// How far a value lies from what is expected of it.
struct Distance {
  double absolute = 0;  ///< The largest difference.
  double relative = 0;  ///< In the L2 norm.
  double ulps = 0;      ///< The largest difference in units in the last place.
  double cosine = 1;
};

/// One value that was judged; of one in a loop, its worst iteration.
struct Check {
  std::string value;
  std::string node;
  std::string op;
  std::string type;
  Distance local;        ///< From its node in float64, on the suspect's own inputs.
  double inherited = 0;  ///< The relative error that those inputs would cause in an exact node.
  Distance total;        ///< From the whole model in float64.
  /// The local error over its bound, at the element where that is largest. Above 1 the value is wrong.
  double excess = 0;
  std::string worst_element;
};

enum class Cause : uint8_t {
  kWrongResult,
  kLowerPrecision,
  kOverflow,
  kFirstNan,
  kShape,
  kDtype,
  // These are never a culprit's.
  kAmplifiedRounding,
  kNearTie,
  kRandom,
};
std::string_view name_of(Cause cause);

struct Finding {
  Cause cause = Cause::kWrongResult;
  Check check;
  std::string detail;
  /// The nodes between the values that the suspect gave and this one. Any of them may be at fault.
  Names region;
  /// Values that would divide that region.
  Names dump_next;
  Names producers;
  Names consumers;
  /// How many elements have an error of at most 1e-3, 1e-2, ... 1e4 times their bound, and of more.
  std::array<int64_t, 9> histogram{};
  /// Writes the region as an ONNX test case: the suspect's inputs, and the referee's output. Only culprits have it.
  std::function<void(const std::filesystem::path&)> save_reproducer;
};

struct Report {
  std::vector<Finding> culprits;  ///< The likeliest first.
  std::vector<Finding> notes;     ///< Differences that are nobody's fault.
  Names failures;                 ///< What is wrong without being a node's fault, such as a missing output.
  Names remarks;                  ///< What limits the verdict.
  std::vector<Check> checks;      ///< In the order of the graph.
  Names outputs;                  ///< The model's.
  int64_t values_checked = 0;
  std::string rule;
  /// For a suspect in float16: nodes that, kept in float32, bring the outputs close to the referee's in a rerun.
  std::optional<Names> keep_float32;

  bool matches() const { return culprits.empty() && failures.empty(); }
  explicit operator bool() const { return matches(); }

  /// A few lines for people, the verdict first.
  std::string explain() const;
  std::string to_json() const;
  /// A page that needs no other file.
  std::string to_html() const;
};
std::ostream& operator<<(std::ostream& out, const Report& report);

Report compare(const Model& model, const Feeds& feeds, const Suspect& suspect, const Options& options = {});

}  // namespace parity
}  // namespace RUSHLIGHT_API rushlight
