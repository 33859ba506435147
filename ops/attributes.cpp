// The attributes of operators that libonnx has no schema for, so that a node with any other is refused. Those of
// ai.onnx.contrib are not listed, since their contract is to ignore what they do not know.
#include <absl/strings/str_split.h>

#include "ops/families.h"

namespace rushlight::ops {

void list_attributes(Registry& ops) {
  const auto list = [&](const std::string& domain, std::initializer_list<std::pair<const char*, std::string>> table) {
    for (const auto& [operators, attributes] : table) {
      for (const std::string_view name : absl::StrSplit(operators, ' '))
        ops.set_attributes(domain + std::string(name), absl::StrSplit(attributes, ' ', absl::SkipEmpty()));
    }
  };
  // Retired operators, and those that ONNX Runtime writes into files of an opset that does not have them.
  list("", {
               {"Affine ParametricSoftplus ScaledTanh", "alpha beta"},
               {"Crop", "border scale"},
               {"DynamicSlice", ""},
               {"ImageScaler", "bias scale"},
               {"LayerNormalization SimplifiedLayerNormalization", "axis epsilon stash_type"},
               {"MeanVarianceNormalization", "across_channels normalize_variance"},
               {"ThresholdedRelu", "alpha"},
           });
  const std::string experts =
      "activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit "
      "swiglu_limit_after_activation use_sparse_mixer";
  list("com.microsoft:",
       {
           {"Attention",
            "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim "
            "scale unidirectional"},
           {"BiasGelu DynamicQuantizeMatMul FastGelu GatedAdd Gelu Inverse LinearAttentionGate MatMulIntegerToFloat",
            ""},
           {"CausalConvWithState",
            "activation channels_last dilation input_channel_offset input_channels ndim state_channels_last "
            "state_length state_update_capacity state_window"},
           {"CDist", "metric"},
           {"DequantizeLinear QLinearConcat QuantizeLinear", "axis"},
           {"DynamicQuantizeLSTM",
            "activation_alpha activation_beta activations clip direction hidden_size input_forget"},
           {"EmbedLayerNormalization", "epsilon mask_index_type"},
           {"FusedConv", "activation activation_params auto_pad dilations group kernel_shape pads strides"},
           {"FusedGemm", "activation activation_alpha activation_beta activation_gamma alpha beta transA transB"},
           {"FusedMatMul", "alpha transA transB transBatchA transBatchB"},
           {"GatedRMSNorm", "activation epsilon"},
           {"GatherBlockQuantized", "bits block_size gather_axis quantize_axis"},
           {"GridSample", "align_corners mode padding_mode"},
           {"GroupQueryAttention",
            "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads "
            "q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax "
            "softcap v_quant_type"},
           {"LinearAttention", "chunk_size kv_num_heads q_num_heads scale state_window update_rule"},
           {"MatMulBnb4", "K N block_size quant_type training_mode transB"},
           {"MatMulNBits", "K N accuracy_level bits block_size weight_prepacked"},
           {"MoE", experts},
           {"MRotaryEmbedding",
            "interleaved is_packed_batching mrope_layout mrope_section num_heads rotary_embedding_dim scale"},
           {"MultiHeadAttention", "mask_filter_value num_heads scale unidirectional"},
           {"MurmurHash3", "positive seed"},
           {"NhwcMaxPool", "auto_pad ceil_mode dilations kernel_shape pads strides"},
           {"QAttention", "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"},
           {"QEmbedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization", "epsilon"},
           {"QGemm TransposeMatMul", "alpha transA transB"},
           {"QLinearAdd QLinearMul QLinearSigmoid QLinearWhere", ""},
           {"QLinearAveragePool", "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"},
           {"QLinearConv", "auto_pad channels_last dilations group kernel_shape pads strides"},
           {"QLinearGlobalAveragePool", "channels_last"},
           {"QLinearLeakyRelu QuickGelu", "alpha"},
           {"QLinearReduceMean", "axes keepdims"},
           {"QLinearSoftmax", "axis opset"},
           {"QMoE", experts + " accuracy_level block_size expert_weight_bits fc1_expert_weight_bits "
                              "fc2_expert_weight_bits fc3_expert_weight_bits quant_type weights_prepacked"},
           {"RotaryEmbedding", "interleaved is_packed_batching num_heads rotary_embedding_dim scale"},
           {"SparseAttention", "do_rotary kv_num_heads num_heads rotary_interleaved scale sparse_block_size"},
           {"Tokenizer", "mark mincharnum pad_value separators tokenexp"},
           {"Trilu", "upper"},
       });
}

}  // namespace rushlight::ops
