// ai.onnx.preview.training: optimizers, and Gradient through libtorch's autograd.
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <unordered_set>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/plan.h"
#include "rushlight/rewrite.h"

namespace rushlight::ops {
namespace {

// Given the learning rate, the step count, a tensor, its regularized gradient and its states, gives the new tensor and
// states.
using Update =
    std::function<Tensors(double rate, double step, const Tensor& x, const Tensor& gradient, const Tensors& states)>;

// The inputs and outputs are grouped by role: all tensors, then all gradients, then each kind of state.
Kernel optimizer(const Node& node, size_t state_count, Update update) {
  const size_t count = (node.inputs.size() - 2) / (2 + state_count);
  require(node.inputs.size() == 2 + count * (2 + state_count), "each tensor needs a gradient and {} states",
          state_count);
  return [=, decay = node.attr<float>("norm_coefficient"), update = std::move(update)](double rate, int64_t step,
                                                                                       const Tensors& inputs) {
    Tensors outputs(count * (1 + state_count));
    for (size_t i = 0; i < count; ++i) {
      Tensors states;
      for (size_t kind = 0; kind < state_count; ++kind) states.push_back(inputs[(2 + kind) * count + i]);
      const Tensors results =
          update(rate, static_cast<double>(step), inputs[i], inputs[count + i] + inputs[i] * decay, states);
      for (size_t role = 0; role < results.size(); ++role) outputs[role * count + i] = results[role];
    }
    return outputs;
  };
}

Kernel adagrad(const Node& node) {
  return optimizer(node, 1,
                   [decay = node.attr<float>("decay_factor"), epsilon = node.attr<float>("epsilon")](
                       double rate, double step, const Tensor& x, const Tensor& gradient, const Tensors& states) {
                     const Tensor squares = states[0] + gradient * gradient;
                     return Tensors{x - rate / (1 + step * decay) * gradient / (squares.sqrt() + epsilon), squares};
                   });
}

Kernel adam(const Node& node) {
  return optimizer(node, 2,
                   [alpha = double{node.attr<float>("alpha")}, beta = double{node.attr<float>("beta")},
                    epsilon = node.attr<float>("epsilon"), shrink = node.attr<float>("norm_coefficient_post")](
                       double rate, double step, const Tensor& x, const Tensor& gradient, const Tensors& states) {
                     const Tensor mean = alpha * states[0] + (1 - alpha) * gradient;
                     const Tensor squares = beta * states[1] + (1 - beta) * gradient * gradient;
                     if (step > 0) rate *= std::sqrt(1 - std::pow(beta, step)) / (1 - std::pow(alpha, step));
                     return Tensors{(1 - shrink) * (x - rate * mean / (squares.sqrt() + epsilon)), mean, squares};
                   });
}

Kernel momentum(const Node& node) {
  return optimizer(node, 1,
                   [alpha = node.attr<float>("alpha"), beta = node.attr<float>("beta"),
                    nesterov = node.choice("mode", {"standard", "nesterov"}) == 1](
                       double rate, double step, const Tensor& x, const Tensor& gradient, const Tensors& states) {
                     const Tensor velocity = alpha * states[0] + (step > 0 ? beta : 1) * gradient;
                     return Tensors{x - rate * (nesterov ? gradient + alpha * velocity : velocity), velocity};
                   });
}

// Gives a Gradient node, as a subgraph, the part of the graph that leads from `xs` and `zs` to `y`.
std::optional<Patch> attach_differentiated_graph(const Node& node, const GraphView& graph) {
  if (node.attributes.contains("body")) return std::nullopt;
  Names independent = node.attr<Names>("xs");
  std::ranges::copy(node.attr<Names>("zs", {}), std::back_inserter(independent));
  require(independent.size() == node.inputs.size(), "it needs one input for each name in xs and zs");
  Graph body{.outputs = {{node.attr<std::string>("y")}}};
  for (const std::string& name : independent) body.inputs.push_back({name});

  Node result = node;
  std::unordered_set<std::string> defined(independent.begin(), independent.end());
  defined.insert("");
  for (Names wanted{body.outputs[0].name}; !wanted.empty();) {
    const std::string name = wanted.back();
    const Node* producer = graph.producer(name);
    if (defined.contains(name)) {
      wanted.pop_back();
    } else if (const Value* constant = graph.constant(name)) {
      body.initializers.push_back({name, *constant});
      defined.insert(name);
    } else if (!producer) {
      fail("y depends on '{}', which is in neither xs nor zs, nor computed before this node", name);
    } else if (const auto missing =
                   std::ranges::find_if(producer->inputs, [&](const auto& input) { return !defined.contains(input); });
               missing != producer->inputs.end()) {
      wanted.push_back(*missing);
    } else {
      Node& copy = body.nodes.emplace_back(*producer);
      for (std::string& output : copy.outputs) {
        if (!defined.insert(output).second) output.clear();
      }
    }
  }
  result.attributes["body"] = {std::move(body)};
  return Patch::replace_with(std::move(result));
}

Kernel gradient(const Node& node, const Target& target) {
  Target plain = target;
  plain.plan = PlanKind::kPlain;
  return [body = Plan(node.attr<Graph>("body"), plain), count = node.attr<Names>("xs").size()](Call& call) {
    const c10::InferenceMode with_autograd(false);
    const c10::impl::ForceDispatchKeyGuard with_view_tracking(c10::default_included_set, c10::default_excluded_set);
    std::vector<Value> inputs;
    Tensors variables;
    for (size_t i = 0; i < call.input_count(); ++i) {
      if (i < count) variables.push_back(call.input(i).tensor().detach().clone().requires_grad_());
      inputs.push_back(i < count ? variables.back() : call.input(i));
    }
    const Tensor y = body.run(std::move(inputs), call.context())[0].tensor();
    const Tensors gradients = y.requires_grad() ? torch::autograd::grad({y}, variables, {at::ones_like(y)}, false,
                                                                        false, /*allow_unused=*/true)
                                                : Tensors(count);
    for (size_t i = 0; i < count; ++i)
      call.set(i, gradients[i].defined() ? gradients[i] : at::zeros_like(variables[i]));
  };
}

}  // namespace

void add_training_ops(Registry& ops) {
  const std::string domain = "ai.onnx.preview.training:";
  ops.add(domain + "Adagrad", 1, adagrad);
  ops.add(domain + "Adam", 1, adam);
  ops.add(domain + "Gradient", 1, gradient).keep_subgraphs().depends_on(Dependence::kUnknown);
  ops.add(domain + "Momentum", 1, momentum);
  ops.add(Rule{"attach_differentiated_graph", Stage::kRequired, {domain + "Gradient"}, attach_differentiated_graph});
}

}  // namespace rushlight::ops
