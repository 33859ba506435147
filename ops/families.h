// Each family of operators is one source file, which ends in one of these.
#pragma once

#include "rushlight/registry.h"

namespace rushlight::ops {

struct TunedSteps;

void add_activation_ops(Registry& ops);
void add_arithmetic_ops(Registry& ops);
void add_attention_ops(Registry& ops);
void add_cast_ops(Registry& ops);
void add_control_flow_ops(Registry& ops);
void add_conv_ops(Registry& ops);
void add_detection_ops(Registry& ops);
void add_generator_ops(Registry& ops);
void add_image_ops(Registry& ops);
void add_indexing_ops(Registry& ops);
void add_linear_algebra_ops(Registry& ops);
void add_linear_attention_ops(Registry& ops);
void add_math_ops(Registry& ops);
void add_normalization_ops(Registry& ops);
void add_packing_ops(Registry& ops);
void add_pad_ops(Registry& ops);
void add_pool_ops(Registry& ops);
void add_quantization_ops(Registry& ops);
void add_random_ops(Registry& ops);
void add_recurrent_ops(Registry& ops);
void add_reduction_ops(Registry& ops);
void add_resize_ops(Registry& ops, const TunedSteps& steps);
void add_sampling_ops(Registry& ops);
void add_selection_ops(Registry& ops);
void add_sequence_ops(Registry& ops);
void add_shape_ops(Registry& ops);
void add_signal_ops(Registry& ops);
void add_text_ops(Registry& ops);
void add_tokenizer_ops(Registry& ops);
void add_training_ops(Registry& ops);
void add_ml_feature_ops(Registry& ops);
void add_ml_linear_ops(Registry& ops);
void add_ml_tree_ops(Registry& ops);
void add_microsoft_attention_ops(Registry& ops, const TunedSteps& steps);
void add_microsoft_blockwise_ops(Registry& ops);
void add_microsoft_expert_ops(Registry& ops);
void add_microsoft_exported_ops(Registry& ops);
void add_microsoft_fused_ops(Registry& ops);
void add_microsoft_gated_ops(Registry& ops);
void add_microsoft_group_query_ops(Registry& ops, const TunedSteps& steps);
void add_microsoft_quantized_ops(Registry& ops);
void add_microsoft_rotary_ops(Registry& ops);
void add_microsoft_tokenizer_ops(Registry& ops);
void add_contrib_bert_ops(Registry& ops);
void add_contrib_bpe_ops(Registry& ops);
void add_contrib_lookup_ops(Registry& ops);

/// Says which attributes the operators take that ONNX has no schema for.
void list_attributes(Registry& ops);

}  // namespace rushlight::ops
