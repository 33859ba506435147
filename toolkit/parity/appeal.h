// Hearing a suspect again under other suppositions, before it is blamed.
#pragma once

#include "toolkit/parity/judge.h"

namespace rushlight::parity {

/// Judges the evidence. If that finds culprits, it tries whether hidden near-ties that went the other way clear them,
/// and else whether a lower precision explains them. If it is inconclusive, it tries whether a stricter test is passed.
Report judge_with_appeals(const Graph& graph, const Feeds& feeds, Evidence evidence, const Options& options);

}  // namespace rushlight::parity
