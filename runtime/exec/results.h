// Who owns the memory of a run's inputs and results.
#pragma once

#include "rushlight/session.h"

namespace rushlight {

inline bool lends_memory(const RunOptions& options) {
  return !options.given_away.empty() || !options.destinations.empty();
}

/// A fed value as the plan gets it. If the caller has given it away, kernels see a tensor that nothing else shares.
Value as_argument(const std::string& name, Value value, const Feeds& feeds, const RunOptions& options);

/// Makes the results the caller's alone, or moves them to their destinations.
void hand_over(std::vector<Value>& results, const std::vector<ValueInfo>& outputs, const RunOptions& options);

/// Throws unless each destination is a tensor of its own for one of the outputs.
void check_destinations(const Feeds& destinations, const std::vector<ValueInfo>& outputs);

}  // namespace rushlight
