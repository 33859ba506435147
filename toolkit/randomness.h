#pragma once

#include <algorithm>

#include "rushlight/model.h"

namespace rushlight {

/// Whether the node, or one in its subgraphs, is a random operator. Dropout is one only when its inputs say so.
inline bool draws_numbers(const Node& node) {
  const bool draws =
      node.is("Bernoulli") || node.is("Multinomial") || (node.domain.empty() && node.op_type.starts_with("Random"));
  return draws || std::ranges::any_of(node.subgraphs(), [](const Graph* graph) {
           return std::ranges::any_of(graph->nodes, draws_numbers);
         });
}

}  // namespace rushlight
