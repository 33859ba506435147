#pragma once

#include "rushlight/registry.h"

namespace rushlight {

/// Applies the rewrites that every plan needs. Throws, listing them all, if operators are not supported.
void make_runnable(Graph& graph, const Target& target);

}  // namespace rushlight
