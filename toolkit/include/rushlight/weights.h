// A model's weights as values of their own, for fine-tuning.
#pragma once

#include <string>
#include <vector>

#include "rushlight/session.h"

namespace RUSHLIGHT_API rushlight {

struct Weight {
  /// The initializer's name, made unique if it lies in a subgraph.
  std::string name;
  Tensor value;
  /// False for what is a setting of its node rather than something learnt: BatchNormalization's statistics, an
  /// exponent, a bound, a scale of Resize or of quantization.
  bool is_learnt = true;
};

/// The floating-point initializers of the graph and its subgraphs.
std::vector<Weight> weights_of(const Model& model);
/// The model with those as further inputs, in place of initializers.
Model with_weights_as_inputs(Model model);
/// The model with other values for them, each rounded to the type of the old one.
Model with_weights(Model model, const Feeds& values);

}  // namespace RUSHLIGHT_API rushlight
