#include <algorithm>
#include <unordered_map>

#include "fast/fused/operators.h"
#include "fast/pointwise.h"
#include "kernels/pointwise/stream.h"

namespace rushlight::fast {
namespace {

// A graph of pointwise nodes with one output, whose inputs have their element types.
class PointwiseGraph {
 public:
  explicit PointwiseGraph(const Graph& graph) : stream_(translate(graph)) {}

  bool operator()(Call& call) const {
    Stream::Operands operands;
    for (size_t i = 0; i < input_types_.size(); ++i) {
      if (call.input(i).element_type() != input_types_[i]) return false;
      operands.push_back(&call.input(i).tensor());
    }
    for (const Tensor& constant : constants_) operands.push_back(&constant);
    if (std::ranges::any_of(bounds_, [&](size_t bound) { return operands[bound]->dim() > 0; })) return false;
    return set_if_defined(call, stream_(operands));
  }

 private:
  // It fills in the other members.
  Stream translate(const Graph& graph) {
    struct Known {
      ElementType type;
      size_t index;
    };
    std::unordered_map<std::string, Known> values;
    for (const ValueInfo& input : graph.inputs) {
      values[input.name] = {input.type.element, input_types_.size()};
      input_types_.push_back(input.type.element);
    }
    const auto add_constant = [&](Tensor constant) {
      constants_.push_back(std::move(constant));
      return input_types_.size() + constants_.size() - 1;
    };
    for (const Constant& constant : graph.initializers)
      values[constant.name] = {constant.value.element_type(), add_constant(constant.value.tensor())};

    // Attributes become constants too, so the results can only be numbered after them.
    constexpr size_t kResults = size_t{1} << 32;
    std::vector<Stream::Step> steps;
    for (const Node& node : graph.nodes) {
      const std::optional<PointwiseOp> op =
          as_pointwise(node, [&](const std::string& name) { return values.at(name).type; });
      if (!op) fail("{} is not pointwise", node.label());
      Stream::Step step{op->function->apply, kResults + steps.size()};
      for (size_t i = 0; i < op->operands.size(); ++i) {
        const PointwiseOp::Operand& operand = op->operands[i];
        step.operands[i] = operand.value.empty() ? add_constant(at::scalar_tensor(operand.number, at::kFloat))
                                                 : values.at(operand.value).index;
        if (op->is("Clip") && i > 0 && step.operands[i] < kResults) bounds_.push_back(step.operands[i]);
      }
      values[node.outputs[0]] = {op->result, step.result};
      steps.push_back(step);
    }
    const size_t sources = input_types_.size() + constants_.size();
    const auto renumber = [&](size_t& index) { index = index >= kResults ? index - kResults + sources : index; };
    for (Stream::Step& step : steps) {
      renumber(step.result);
      std::ranges::for_each(step.operands, renumber);
    }
    return {std::move(steps), dtype_of(values.at(graph.nodes.back().outputs[0]).type)};
  }

  // The stream's operands are the graph's inputs, and then these constants.
  std::vector<ElementType> input_types_;
  Tensors constants_;
  std::vector<size_t> bounds_;  // Operands that must be single numbers, as Clip's bounds are.
  Stream stream_;
};

// A Mul that does not broadcast.
Tensor apply_gate(const Tensor& gate, const Tensor& linear) {
  require(gate.sizes() == linear.sizes(), "A and B must have one shape");
  require(linear.scalar_type() == at::kFloat, "A is float, so B must be too");
  Tensor y = allocate(gate.sizes());
  return at::mul_out(y, gate, linear);
}

}  // namespace

void add_fused_pointwise(Registry& ops) {
  add_fused(ops, "Pointwise", [](const Node& node, const Target& target) {
    const auto& graph = node.attr<Graph>("original");
    const PointwiseGraph stream(graph);
    const Attempt direct = on_bytes_alone(graph, target);
    return or_original(node, target,
                       direct ? Attempt([=](Call& call) { return direct(call) || stream(call); }) : stream);
  });
  add_fused(ops, "Gate", apply_gate);
  // This says what the node means. It mostly runs as a step of a stream instead.
  add_fused(ops, "RoundToHalf", [](const Tensor& x) { return x.to(at::kHalf).to(at::kFloat); });
}

}  // namespace rushlight::fast
