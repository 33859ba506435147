#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rushlight::test {

/// A valid use of an operator, from a version on, that works in any type.
struct Sample {
  std::string op_type;
  int64_t since;
  /// A word for each input: "2x3" is ones of that shape, "-" is omitted, and anything else a JSON literal.
  std::string inputs;
  std::string attributes;
  size_t outputs = 1;
};

/// An operator that has none takes a 2x2 tensor for each input that it requires.
const std::vector<Sample>& samples();

}  // namespace rushlight::test
