// Running one node in the several ways that judging it takes.
#pragma once

#include <unordered_map>

#include "toolkit/parity/track.h"

namespace rushlight::parity {

class Referee {
 public:
  /// `narrowest` is how the suspect may hold any float, whatever the model declares.
  /// A strict referee expects functions such as Erf to be right to the last bits.
  Referee(const Options& options, const Format& narrowest, bool is_strict);

  std::vector<Outcome> evaluate(const Node& node, const Tracks& inputs);
  /// The node in float64, with its real inputs first rounded to `dtype`.
  Values evaluate_rounded(const Node& node, const Tracks& inputs, at::ScalarType dtype);
  /// For a value that was reached in another way: through the nodes of a subgraph, or through none.
  Outcome outcome_of(Track track) const;

 private:
  enum class Mode : uint8_t { kDeclared, kFloat64 };

  Format held_in(const Value& value, const Arithmetic& arithmetic) const;
  double approximation_in(const Format& format) const;
  /// Nothing if the node fails.
  Values run(const Node& node, Mode mode, Values inputs);
  /// What an honest runtime might give, from one of the inputs' samples.
  Values draw_sample(const Node& node, const Tracks& inputs, const Arithmetic& arithmetic, size_t sample);
  std::vector<std::optional<Format>> movable_inputs(const Node& node, const Tracks& inputs,
                                                    const Arithmetic& arithmetic);
  const Kernel& kernel(const Node& node, Mode mode);

  const Options& options_;
  Format narrowest_;
  bool is_strict_;
  std::array<std::unordered_map<const Node*, Kernel>, 2> kernels_;
  uint64_t seed_ = 0;
};

}  // namespace rushlight::parity
