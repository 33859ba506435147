// The plain operators, and the fast plan on top of them.
#include "fast/fused/attention.h"
#include "fast/fused/operators.h"
#include "fast/rewrite/rules.h"
#include "kernels/conv/resample.h"
#include "ops/plain_operators.h"

namespace rushlight {

const Registry& standard_registry() {
  static const Registry kRegistry = [] {
    using namespace fast;
    Registry registry;
    add_plain_operators(registry, {attention_for, resample});
    for (const auto add : {add_fused_attention, add_fused_convolutions, add_fused_normalizations, add_fused_pointwise,
                           add_fused_products, add_fused_quantization, add_fused_decoding, add_fused_recurrent,
                           add_fused_sizes, add_programs, add_tuned_kernels}) {
      add(registry);
    }
    add_shape_inference(registry);
    // Within a stage, a node is offered to the rules in this order. The passes run in it too.
    for (const auto add :
         {add_size_list_pass, add_simplifications, add_size_rules, add_widening, add_quantization_rules,
          add_recognitions, add_attention_rules, add_linear_rules, add_conv_rules, add_held_weight_rules,
          add_integer_rules, add_epilogue_rules, add_normalization_rules, add_recurrent_rules, add_cache_rules,
          add_pointwise_rules, add_program_passes}) {
      add(registry);
    }
    registry.seal();
    return registry;
  }();
  return kRegistry;
}

}  // namespace rushlight
