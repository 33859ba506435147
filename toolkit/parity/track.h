// What the referee knows about one value of the graph.
#pragma once

#include "toolkit/parity/measure.h"

namespace rushlight::parity {

/// How often a node is run with its rounding errors drawn anew.
inline constexpr size_t kSamples = 3;

struct Track {
  /// In float64 from the model's inputs, but deciding near-ties as `local` does. None once that run has failed.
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
  /// The largest relative error that may have passed for a near-tie above it.
  double blur = 0;
  /// How many Alternatives lie between it and the values that the suspect gave.
  size_t open_choices = 0;

  /// Its elements are indices, classes or truth values, and its samples show the other candidates.
  bool holds_labels = false;
  /// The suspect computed it, and has shown it.
  bool is_given = false;
  /// Where it is an infinity or NaN cast to an integer, or is computed from one. It may be undefined, and broadcasts.
  Tensor open_elements;
  /// Its place in the Lineage.
  size_t origin = 0;

  const Value& sample(size_t index) const { return samples.empty() ? local : samples[index]; }
  /// Takes on what a value that it is computed from passes down.
  void inherit(const Track& source) {
    is_unknown |= source.is_unknown;
    is_fragile |= source.is_fragile;
    is_explained |= source.is_explained;
    follows_a_fault |= source.follows_a_fault;
    if (source.spoiled_by) spoiled_by = std::min(*source.spoiled_by, spoiled_by.value_or(SIZE_MAX));
    blur = std::max(blur, source.blur);
    open_choices = std::max(open_choices, source.open_choices);
  }
};
using Tracks = std::vector<Track>;

/// Another way for a near-tie to go: these elements of a value, in row-major order, would be these numbers.
struct Alternative {
  Ints places;
  Doubles numbers;

  auto operator<=>(const Alternative&) const = default;
};

/// One output of a node.
struct Outcome {
  Track track;
  Expectation expectation;
  /// If there are any, the track's samples all follow `local`, and so do not widen the bounds below it.
  std::vector<Alternative> alternatives;
  /// It moves in steps as the node's real inputs move smoothly.
  bool is_stepped = false;
};

}  // namespace rushlight::parity
