#pragma once

#include <map>
#include <string>
#include <utility>

#include "rushlight/session.h"

namespace RUSHLIGHT_API rushlight {

struct RandomInputs {
  /// By input name. A free dimension takes its size from these, or from given inputs with the same symbol; else it
  /// is 1.
  std::map<std::string, Ints> shapes;
  /// By input name; "" stands for all. The default is [0, 1], with the upper end included for integers.
  std::map<std::string, std::pair<double, double>> ranges;
  uint64_t seed = 1;
};

/// Adds a random tensor for each input of the session that `feeds` lacks.
void add_random_inputs(Feeds& feeds, const Session& session, const RandomInputs& options);

}  // namespace RUSHLIGHT_API rushlight
