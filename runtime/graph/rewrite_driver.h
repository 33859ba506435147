#pragma once

#include "rushlight/registry.h"

#include "rushlight/rewrite.h"

namespace rushlight {

/// Applies the target's rules of one stage to a prepared graph and its subgraphs, in time linear in
/// their size, and prunes them. Outputs keep their positions but may change their names.
void rewrite(Graph& graph, const Target& target, Stage stage);

/// Runs the stages after Stage::kRequired, then the passes.
void optimize(Graph& graph, const Target& target);

}  // namespace rushlight
