// Running one node in the several ways that judging it takes.
#pragma once

#include <unordered_map>

#include "toolkit/parity/measure.h"

namespace rushlight::parity {

using Values = std::vector<Value>;

/// How often a node is run with its rounding errors drawn anew.
inline constexpr size_t kSamples = 3;

/// One value of the graph, as the referee follows it.
struct Track {
  /// In float64 from the model's inputs. None once that run has failed.
  Value exact;
  /// From the nearest values that the suspect gave, each node in float64 and then rounded to its declared type.
  Value local;
  /// From the same start, in the declared types and with rounding errors drawn at random. Empty if all equal `local`.
  Values samples;

  /// It hangs on random numbers, or on a node that cannot run on what the suspect gave.
  bool is_unknown = false;
  /// A near-tie may have changed its shape.
  bool is_fragile = false;
  /// Something above it already accounts for a difference from `exact`.
  bool is_explained = false;
  bool follows_a_fault = false;
  /// The note on the overflow or NaN that it still suffers from.
  std::optional<size_t> spoiled_by;
  /// Its place in the Lineage.
  size_t origin = 0;

  const Value& sample(size_t index) const { return samples.empty() ? local : samples[index]; }
};
using Tracks = std::vector<Track>;

/// One output of a node.
struct Outcome {
  Track track;
  Expectation expectation;
};

class Referee {
 public:
  /// `narrowest` is the type that the suspect may hold any real number in, whatever the model declares.
  Referee(const Options& options, at::ScalarType narrowest);

  std::vector<Outcome> evaluate(const Node& node, const Tracks& inputs);
  /// The node in float64, with its real inputs first rounded to `dtype`.
  Values evaluate_rounded(const Node& node, const Tracks& inputs, at::ScalarType dtype);
  /// For a value that was reached in another way: through the nodes of a subgraph, or through none.
  Outcome outcome_of(Track track) const;

 private:
  enum class Mode : uint8_t { kDeclared, kFloat64 };

  at::ScalarType held_in(const Value& value) const;
  /// Nothing if the node fails.
  Values run(const Node& node, Mode mode, Values inputs);
  Values jittered(const Node& node, const Tracks& inputs, const Arithmetic& arithmetic, size_t sample);
  std::vector<Values> near_ties(const Node& node, const Tracks& inputs, const Arithmetic& arithmetic);
  const Kernel& kernel(const Node& node, Mode mode);

  const Options& options_;
  at::ScalarType narrowest_;
  std::array<std::unordered_map<const Node*, Kernel>, 2> kernels_;
  uint64_t seed_ = 0;
};

}  // namespace rushlight::parity
