#include "fast/rewrite/patterns.h"

#include <cmath>

namespace rushlight::fast {

bool is_number(const GraphView& graph, const std::string& value, double number) {
  const std::optional<float> constant = scalar_constant(graph, value);
  return constant && std::abs(*constant - number) <= 2e-7 * std::abs(number);
}

std::string operand_beside(const GraphView& graph, const std::string& value, std::string_view op, double number) {
  const Node* node = graph.sole_producer(value, op);
  if (!node) return "";
  if (is_number(graph, node->inputs[1], number)) return node->inputs[0];
  return (op == "Add" || op == "Mul") && is_number(graph, node->inputs[0], number) ? node->inputs[1] : "";
}

std::string operand_of(const GraphView& graph, const std::string& value, std::string_view op) {
  const Node* node = graph.sole_producer(value, op);
  return node ? node->inputs[0] : "";
}

Names factors_of(const GraphView& graph, const Node& product) {
  constexpr size_t kMostFactors = 5;
  Names factors = product.inputs;
  for (size_t i = 0; i < factors.size() && factors.size() < kMostFactors;) {
    const Node* inner = graph.sole_producer(factors[i], "Mul");
    if (!inner) {
      ++i;
      continue;
    }
    factors[i] = inner->inputs[0];
    factors.push_back(inner->inputs[1]);
  }
  return factors;
}

}  // namespace rushlight::fast
