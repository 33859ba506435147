// The groups of rules, one to a file, and what they write fused nodes with.
#pragma once

#include "fast/descriptions.h"

namespace rushlight::fast {

void add_shape_inference(Registry& ops);
void add_simplifications(Registry& ops);
void add_size_list_pass(Registry& ops);
void add_size_rules(Registry& ops);
void add_widening(Registry& ops);
void add_quantization_rules(Registry& ops);
void add_held_weight_rules(Registry& ops);
void add_integer_rules(Registry& ops);
void add_cache_rules(Registry& ops);
void add_recognitions(Registry& ops);
void add_attention_rules(Registry& ops);
void add_linear_rules(Registry& ops);
void add_conv_rules(Registry& ops);
void add_epilogue_rules(Registry& ops);
void add_normalization_rules(Registry& ops);
void add_recurrent_rules(Registry& ops);
void add_pointwise_rules(Registry& ops);
void add_program_passes(Registry& ops);

/// Registers a rule for the targets of which `keeps_types` holds, or `has_fused_kernels`.
void add_float_rule(Registry& ops, Rule rule);
void add_cpu_rule(Registry& ops, Rule rule);

/// A fused node that takes the name and the outputs of `replaced`.
Node fused_node(const std::string& op_type, const Node& replaced, Names inputs, std::any details = {});
/// Makes `layer` the details of a node, and sums it up in the attributes for those who trace or inspect the plan.
Node with_layer(Node node, Layer layer);
/// The producer of `value` with another layer, in the place of its reader `last`.
Patch continued(const GraphView& graph, const std::string& value, const Node& last, Layer layer);
/// A constant as one number for each channel of `value`, which the layer gives. Undefined unless it broadcasts that way
/// and leaves the rank alone.
Tensor per_channel(const Tensor* constant, const Layer& layer, const GraphView& graph, const std::string& value);
/// The least rank that the layer's output `value` can have.
int64_t least_rank(const Layer& layer, const GraphView& graph, const std::string& value);
/// Gives a fused node the nodes that it stands for, to run where its kernel does not apply.
/// What they read beyond the node's inputs is added to those.
void attach_original(Node& fused, std::vector<Node> nodes, const GraphView& graph);

/// The layer of a node, or its chain of them. None for any other node, or for null.
std::vector<Layer> layers_in(const Node* node);

/// The outputs of a node whose inputs are all constants, as constants. Nothing if it should be left to the run.
std::optional<Patch> evaluated(const Node& node, const GraphView& graph);
/// Whether the node is a Concat that lengthens one of the graph's inputs, as that of a decoder's cache does.
bool extends_an_input(const Node& node, const GraphView& graph);

/// Whether `axis` is certain to name the last axis of the value.
bool is_last_axis(const GraphView& graph, const std::string& value, int64_t axis);
/// A constant float tensor; null if the value is anything else.
const Tensor* float_constant(const GraphView& graph, const std::string& value);
/// A constant float of rank 0.
std::optional<float> scalar_constant(const GraphView& graph, const std::string& value);
/// The parts of a value that is a concatenation along the channels and has one reader; otherwise the value itself.
Names channel_parts(const GraphView& graph, const std::string& value);

}  // namespace rushlight::fast
