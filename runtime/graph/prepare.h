#pragma once

#include "rushlight/model.h"

namespace rushlight {

/// Subgraphs and function calls may nest this deep.
inline constexpr size_t kMaxNesting = 64;
/// Inlining local functions may produce this many nodes.
inline constexpr size_t kMaxInlinedNodes = 2'000'000;

/// The graph that sessions compile: functions inlined, schema defaults filled in, sparse initializers
/// made dense, captured values made explicit, and nodes in an order in which they can run.
/// With `outputs`, those values take the place of the graph's own outputs.
Graph prepare(Model model, const Names& outputs = {});

}  // namespace rushlight
