// What the rewrites and kernels of the fast plan share.
#pragma once

#include <ATen/Parallel.h>

#include <mutex>

#include "ops/common.h"
#include "ops/fast/parallel.h"
#include "ops/fast/simd/simd.h"
#include "rushlight/memory.h"
#include "rushlight/plan.h"

namespace rushlight::ops::fast {

/// The domain of the fused operators.
inline const std::string kDomain = "rushlight";

void add_simplifications(Registry& ops);
void add_widening(Registry& ops);
void add_recognitions(Registry& ops);
void add_attention(Registry& ops);
void add_blockwise(Registry& ops);
void add_channel_affine(Registry& ops);
void add_conv(Registry& ops);
void add_epilogues(Registry& ops);
void add_linear(Registry& ops);
void add_normalization(Registry& ops);
void add_pools(Registry& ops);
void add_quantized(Registry& ops);
void add_recurrent(Registry& ops);
void add_separable(Registry& ops);
void add_tensor_ops(Registry& ops);
void add_pointwise(Registry& ops);
void add_compiled(Registry& ops);

/// Registers "rushlight:<name>", which yields floats.
template <class Definition>
Operator& add_fused(Registry& ops, const std::string& name, Definition definition) {
  Operator& op =
      ops.add(kDomain + ":" + name, 1, std::move(definition)).depends_on(Dependence::kInputs).keep_subgraphs();
  op.output_type = [](const Node&, size_t, const GraphView&) { return ElementType::kFloat; };
  return op;
}

/// Whether floats stay floats under the target's precision.
bool keeps_types(const Target& target);
/// Whether, besides, the target is the CPU, which our own fused kernels serve.
bool has_fused_kernels(const Target& target);
/// Registers a rule that applies only to some targets: those that `serves`, and those of the two kinds above.
void add_rule_for(bool (*serves)(const Target&), Registry& ops, Rule rule);
void add_float_rule(Registry& ops, Rule rule);
void add_cpu_rule(Registry& ops, Rule rule);

/// A fused node that takes the name and the outputs of `replaced`.
Node fused_node(const std::string& op_type, const Node& replaced, Names inputs, Attributes attributes = {});
/// Gives a fused node the nodes that it stands for, to run where its kernel does not apply.
/// What they read beyond the node's inputs is added to those.
void attach_original(Node& fused, std::vector<Node> nodes, const GraphView& graph);
/// A kernel that runs the node's original unless `attempt(call)` returns true.
Kernel or_original(const Node& fused, const Target& target, std::function<bool(Call&)> attempt);
/// A rule that wraps a standard node, when its first input is float, in the fused node `op_type`.
Rule wrap_in(const std::string& op_type, Names on, std::function<bool(const Node&)> applies = {});

/// A constant float tensor; null if the value is anything else.
const Tensor* float_constant(const GraphView& graph, const std::string& value);
/// A constant float of rank 0.
std::optional<float> scalar_constant(const GraphView& graph, const std::string& value);
inline bool is_float(const Value& value) { return value.is_tensor() && value.tensor().scalar_type() == at::kFloat; }
inline const float* floats(const Tensor& tensor) { return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr; }
/// The tensor in a Constant attribute; undefined if the attribute is absent.
Tensor tensor_attr(const Node& node, std::string_view key);
inline Attribute tensor_attribute(Tensor tensor) { return {Constant{.value = std::move(tensor)}}; }

/// Whether a weight is a whole number or a simple fraction such as 3/16, as in a filter that counts, blurs or takes
/// differences. The products of such weights with whole numbers add up exactly, and models rely on that.
bool is_exact_weight(float weight);

/// The tensor itself if it has this layout, and otherwise a pooled copy that has.
Tensor dense(const Tensor& x, at::MemoryFormat format = at::MemoryFormat::Contiguous);

/// A value that is made when it is first needed, once, whichever thread asks.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(const Make& make) const {
    if (!state_->is_made.load(std::memory_order_acquire)) {
      const std::scoped_lock lock(state_->mutex);
      if (!state_->value) state_->value = std::make_unique<T>(make());
      state_->is_made.store(true, std::memory_order_release);
    }
    return *state_->value;
  }

 private:
  struct State {
    std::atomic<bool> is_made = false;
    std::mutex mutex;
    std::unique_ptr<T> value;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace rushlight::ops::fast
