#include "ops/plain_operators.h"

#include "ops/families.h"

namespace rushlight::ops {

void add_plain_operators(Registry& ops, const TunedSteps& steps) {
  for (const auto add_family : {
           add_activation_ops,
           add_arithmetic_ops,
           add_attention_ops,
           add_cast_ops,
           add_control_flow_ops,
           add_conv_ops,
           add_detection_ops,
           add_generator_ops,
           add_indexing_ops,
           add_linear_algebra_ops,
           add_linear_attention_ops,
           add_math_ops,
           add_normalization_ops,
           add_packing_ops,
           add_pad_ops,
           add_pool_ops,
           add_quantization_ops,
           add_random_ops,
           add_recurrent_ops,
           add_reduction_ops,
           add_sampling_ops,
           add_selection_ops,
           add_sequence_ops,
           add_shape_ops,
           add_signal_ops,
           add_text_ops,
           add_training_ops,
           add_ml_feature_ops,
           add_ml_linear_ops,
           add_ml_tree_ops,
           add_microsoft_blockwise_ops,
           add_microsoft_expert_ops,
           add_microsoft_exported_ops,
           add_microsoft_fused_ops,
           add_microsoft_gated_ops,
           add_microsoft_quantized_ops,
           add_microsoft_rotary_ops,
           add_microsoft_tokenizer_ops,
           add_contrib_bert_ops,
           add_contrib_bpe_ops,
           add_contrib_lookup_ops,
           add_tokenizer_ops,
       }) {
    add_family(ops);
  }
  for (const auto add_family : {add_resize_ops, add_microsoft_attention_ops, add_microsoft_group_query_ops})
    add_family(ops, steps);
#if RUSHLIGHT_WITH_IMAGES
  add_image_ops(ops);
#endif
  list_attributes(ops);
}

}  // namespace rushlight::ops
