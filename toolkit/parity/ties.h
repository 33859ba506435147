// Near-ties: the places where honest rounding may decide a comparison, an index or a rounding either way.
#pragma once

#include "toolkit/parity/track.h"

namespace rushlight::parity {

/// The near-ties of one execution of a node.
class NearTies {
 public:
  /// Runs the node in its declared types. It gives nothing if the node fails.
  using Run = std::function<Values(Values inputs)>;
  /// `formats` says how the suspect holds each input, and is absent for one that rounding cannot move.
  NearTies(const Node& node, const Arithmetic& arithmetic, const Tracks& inputs,
           const std::vector<std::optional<Format>>& formats, uint64_t seed, const Run& run);

  /// Says in the outcome of a stepped output what the ties allow: as a few alternatives if it can, and else as samples.
  void apply(size_t output, Outcome& outcome) const;

 private:
  void find_reaches(const std::vector<std::optional<Format>>& formats);
  Values pushed(uint64_t seed, double direction) const;

  const Node& node_;
  const Arithmetic& arithmetic_;
  const Tracks& inputs_;
  Tensors reaches_;   // How far each element of each input may be from `local`. Undefined if it cannot move.
  double width_ = 0;  // The largest of those, in the norm and relative to its input.
  std::vector<Values> runs_;
};

Value with_alternative(const Value& value, const Alternative& alternative);

}  // namespace rushlight::parity
