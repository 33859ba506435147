// The attributes of operators that libonnx has no schema for, so that a node with any other is refused. Those of
// ai.onnx.contrib are not listed, since their contract is to ignore what they do not know.
#include <absl/strings/str_split.h>

#include "ops/families.h"

namespace rushlight::ops {

void list_attributes(Registry& ops) {
  const auto list = [&](const std::string& domain, std::initializer_list<std::pair<const char*, const char*>> table) {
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
  list("com.microsoft:",
       {
           {"Attention",
            "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim "
            "scale unidirectional"},
           {"BiasGelu DynamicQuantizeMatMul FastGelu Gelu MatMulIntegerToFloat", ""},
           {"DequantizeLinear QLinearConcat QuantizeLinear", "axis"},
           {"DynamicQuantizeLSTM",
            "activation_alpha activation_beta activations clip direction hidden_size input_forget"},
           {"EmbedLayerNormalization", "epsilon mask_index_type"},
           {"FusedConv", "activation activation_params auto_pad dilations group kernel_shape pads strides"},
           {"FusedGemm", "activation activation_alpha activation_beta activation_gamma alpha beta transA transB"},
           {"FusedMatMul", "alpha transA transB transBatchA transBatchB"},
           {"GatherBlockQuantized", "bits block_size gather_axis quantize_axis"},
           {"GroupQueryAttention",
            "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads "
            "q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax "
            "softcap v_quant_type"},
           {"MatMulBnb4", "K N block_size quant_type training_mode transB"},
           {"MatMulNBits", "K N accuracy_level bits block_size weight_prepacked"},
           {"MultiHeadAttention", "mask_filter_value num_heads scale unidirectional"},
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
           {"RotaryEmbedding", "interleaved is_packed_batching num_heads rotary_embedding_dim scale"},
           {"Tokenizer", "mark mincharnum pad_value separators tokenexp"},
       });
}

}  // namespace rushlight::ops
