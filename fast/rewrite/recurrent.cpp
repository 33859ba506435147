// Finds LSTM and GRU with their usual activations and constant weights.
#include "fast/rewrite/rules.h"

namespace rushlight::fast {
namespace {

int64_t gate_count(const Node& node) { return node.is("GRU") ? 3 : 4; }
int64_t direction_count(const Node& node) { return node.attr<std::string>("direction", "") == "bidirectional" ? 2 : 1; }

std::optional<Patch> lower_recurrent(const Node& node, const GraphView& graph) {
  const bool is_lstm = !node.is("GRU");
  const bool rounds = node.domain == kDomain;
  const Names usual = is_lstm ? Names{"Sigmoid", "Tanh", "Tanh"} : Names{"Sigmoid", "Tanh"};
  const Names activations = node.attr<Names>("activations", {});
  for (size_t i = 0; i < activations.size(); ++i) {
    if (activations[i] != usual[i % usual.size()]) return std::nullopt;
  }
  const Tensor* w = float_constant(graph, node.inputs[kW]);
  const Tensor* r = float_constant(graph, node.inputs[kR]);
  if (!w || !r || w->dim() != 3 || r->dim() != 3 || w->numel() == 0 || node.has_input(kPeepholes)) return std::nullopt;
  if ((node.opset < 7 && !rounds) || node.flag("layout") || node.flag("input_forget") ||
      node.attributes.contains("clip"))
    return std::nullopt;
  const int64_t hidden = node.attr<int64_t>("hidden_size", r->size(2));
  if (hidden != r->size(2)) return std::nullopt;
  const Ints rows{direction_count(node), gate_count(node) * hidden};
  const Tensor no_bias = at::zeros({r->size(0), 2 * r->size(1)}, at::kFloat);
  const Tensor* bias = node.has_input(kB) ? float_constant(graph, node.inputs[kB]) : &no_bias;
  if (w->sizes().slice(0, 2) != rows || r->sizes().slice(0, 2) != rows || !bias || bias->sizes() != no_bias.sizes())
    return std::nullopt;

  const bool is_reversed =
      node.attributes.contains("direction") && node.choice("direction", {"forward", "reverse", "bidirectional"}) == 1;
  Node fused =
      fused_node(is_lstm ? "LSTM" : "GRU", node, node.inputs,
                 RecurrentLayer{is_lstm, node.flag("linear_before_reset"), is_reversed, *w, *r, *bias, rounds});
  fused.inputs.resize(kPeepholes);
  attach_original(fused, {node}, graph);
  return Patch::replace_with(std::move(fused));
}

}  // namespace

void add_recurrent_rules(Registry& ops) {
  add_cpu_rule(ops, {"lower_recurrent", Stage::kLower, {"LSTM", "GRU", kDomain + ":RoundingLSTM"}, lower_recurrent});
}

}  // namespace rushlight::fast
