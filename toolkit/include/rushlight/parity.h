// Judging what another runtime computed, node by node, against the model in float64. See docs/parity.md.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <limits>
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
  /// The model's first outputs, in order.
  static Dump of_outputs(const Model& model, const std::vector<Value>& outputs);
  /// A .npz file, a folder of .pb files, or Polygraphy's JSON. The first two are read as their values are needed.
  /// A value without a name of its own (output_K.pb, arr_K) is the model's output K.
  /// Polygraphy's file may have several runners, but only one iteration.
  static Dump load(const std::filesystem::path& path, const Model& model);

  Names names() const;
  bool contains(const std::string& name) const { return readers_.contains(name); }
  /// A .pb file does not say what kind of value it holds, so `like` must.
  Value read(const std::string& name, const Type& like) const { return readers_.at(name)(like); }

  /// If the file came from several runners, the values of each under its name. This dump then has none of its own.
  const std::vector<Dump>& runners() const { return runners_; }
  const std::string& runner() const { return runner_; }

 private:
  std::map<std::string, std::function<Value(const Type&)>> readers_;
  std::vector<Dump> runners_;
  std::string runner_;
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

/// A runtime whose Python package the user has installed: "onnxruntime", "openvino", "opencv" or "tract".
struct PackagedRuntime {
  std::string name;
  Names options;                   ///< Each is KEY=VALUE. docs/parity.md lists them.
  std::string python = "python3";  ///< The interpreter that has the package.

  /// Its name, version and options. Throws if the package is missing, or an option is unknown.
  std::string describe(const std::stop_token& stop = {}) const;
  Runtime runtime(std::stop_token stop = {}) const;
};

using Suspect = std::variant<Dump, Variant, Runtime>;

struct Options {
  /// Fixed bounds, `atol + rtol * |expected|`, by the name of a value; "" stands for all. Others get derived bounds.
  std::map<std::string, double> atol;
  std::map<std::string, double> rtol;
  const Registry* registry = &standard_registry();
  std::stop_token stop;
  /// kBFloat16, kFloat16 or kTF32 lets the suspect compute floats so, and asks only that it be as good as that can be.
  Precision allow = Precision::kModel;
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
  int64_t opset = 0;
  Names attributes;    ///< Each is "name=value".
  std::string runner;  ///< Set only for a dump from several runners.
};

/// An output whose resolution is coarser than this makes the verdict inconclusive.
inline constexpr double kCoarsestResolution = 0.1;

/// What was found out about one of the model's outputs.
struct OutputResult {
  std::string name;
  std::string type;
  std::optional<Distance> error;  ///< From the model in float64. Absent if the output was not judged.
  /// The relative error, in the L2 norm, from which on any fault would have been noticed.
  double resolution = std::numeric_limits<double>::infinity();
  /// If that is too coarse: why, and the values that would sharpen it.
  std::string reason;
  Names dump_next;

  bool is_resolved() const { return resolution <= kCoarsestResolution; }
};

/// From the best to the worst.
enum class Verdict : uint8_t { kMatch, kInconclusive, kMismatch };
std::string_view name_of(Verdict verdict);

/// What a report is about, in words. Whoever calls `compare` may fill it in.
struct Subject {
  std::string model;
  std::string suspect;
  std::string command;
};

/// A culprit that was written as a test case.
struct Reproducer {
  std::filesystem::path folder;
  std::optional<bool> shows_fault;  ///< Absent if the suspect could not be run on it.
  std::string detail;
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

  std::vector<OutputResult> results;  ///< For each of `outputs`.
  Subject subject;
  std::optional<Reproducer> reproducer;

  Verdict verdict() const;
  bool matches() const { return verdict() == Verdict::kMatch; }
  explicit operator bool() const { return matches(); }

  /// A few lines for people, the verdict first.
  std::string explain() const;
  std::string to_json() const;
  /// A page that needs no other file.
  std::string to_html() const;
};
std::ostream& operator<<(std::ostream& out, const Report& report);

Report compare(const Model& model, const Feeds& feeds, const Suspect& suspect, const Options& options = {});

/// Writes a culprit as an ONNX test case, and runs the suspect on that to see whether the fault shows there too.
Reproducer write_reproducer(const Finding& culprit, const std::filesystem::path& folder, const Suspect& suspect,
                            const Options& options = {});

}  // namespace parity
}  // namespace RUSHLIGHT_API rushlight
