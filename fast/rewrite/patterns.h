// Small questions that rules ask about arithmetic.
#pragma once

#include "fast/rewrite/rules.h"

namespace rushlight::fast {

/// Whether the value is a constant of rank 0 that is `number`, as nearly as exporters write it.
bool is_number(const GraphView& graph, const std::string& value, double number);

/// If `value` has one reader and is `op(x, number)` or, for Add and Mul, `op(number, x)`: x. Otherwise "".
std::string operand_beside(const GraphView& graph, const std::string& value, std::string_view op, double number);
/// If `value` has one reader and is `op(x)`: x. Otherwise "".
std::string operand_of(const GraphView& graph, const std::string& value, std::string_view op);

/// The factors of a Mul, looking through factors that are products with one reader.
Names factors_of(const GraphView& graph, const Node& product);

}  // namespace rushlight::fast
