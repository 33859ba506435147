// com.microsoft: mixtures of experts, with real or quantized weights.
#include <algorithm>

#include "ops/families.h"
#include "ops/linear_algebra.h"
#include "ops/microsoft/blockwise.h"
#include "ops/microsoft/expansion.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

using namespace microsoft;

// One projection of all experts. The first axis of each tensor counts the experts.
struct Projection {
  OptionalTensor weights;  // [experts, outputs, inputs], or their codes.
  OptionalTensor bias;
  OptionalTensor scales;  // One for each output, or for each block of its inputs.
  OptionalTensor zero_points;
  int64_t bits = 0;  // 0 for real weights.

  Tensor operator()(const Tensor& x, int64_t expert) const {
    const Tensor y = ops::matmul(x, matrix(expert, x.scalar_type()).t());
    return bias ? y + (*bias)[expert] : y;
  }

  // Only the experts that are chosen are ever unpacked.
  Tensor matrix(int64_t expert, at::ScalarType dtype) const {
    require(weights->dim() == 3, "the experts' weights must have rank 3");
    if (bits == 0) return (*weights)[expert].to(dtype);
    require(weights->scalar_type() == at::kByte && scales, "quantized weights must be uint8, and need scales");
    const int64_t outputs = weights->size(1);
    const Tensor factors = (*scales)[expert].to(dtype).reshape({outputs, -1, 1});
    const int64_t blocks = factors.size(1);
    const Tensor codes = unpack((*weights)[expert], bits).to(dtype).reshape({outputs, blocks, -1});
    if (!zero_points) return ((codes - (1 << (bits - 1))) * factors).flatten(1);
    const Tensor centres =
        unpack((*zero_points)[expert], bits).narrow(-1, 0, zero_points->dim() == 3 ? blocks : outputs);
    return ((codes - centres.reshape(factors.sizes())) * factors).flatten(1);
  }
};

// Into the inner size, back out of it, and a second way in whose result the first one gates.
using Projections = std::array<Projection, 3>;

class Experts {
 public:
  explicit Experts(const Node& node)
      : chosen_(node.attr<int64_t>("k", 1)),
        normalizes_(node.flag("normalize_routing_weights")),
        activation_(node.attr<std::string>("activation_type", "relu")),
        fusion_(node.attr<int64_t>("swiglu_fusion", 0)),
        alpha_(node.attr("activation_alpha", 1.0F)),
        beta_(node.attr("activation_beta", 0.0F)),
        limit_(node.attr("swiglu_limit", HUGE_VALF)) {
    static const Names kActivations{"gelu", "identity", "relu", "silu", "swiglu"};
    refuse(node, {"swiglu_limit_after_activation", "use_sparse_mixer"});
    require(std::ranges::contains(kActivations, activation_), "the activation '{}' is not supported", activation_);
    require(fusion_ >= 0 && fusion_ <= 2, "swiglu_fusion must be 0, 1 or 2");
  }

  // `shares`, if given, weigh the chosen experts in place of the softmax of `logits`.
  Tensor operator()(const Tensor& x, const Tensor& logits, const OptionalTensor& shares,
                    const Projections& layers) const {
    require(x.dim() >= 2 && layers[0].weights && layers[1].weights,
            "it needs rows of input, and the weights of fc1 and fc2");
    const Tensor rows = x.flatten(0, -2).to(at::promote_types(x.scalar_type(), at::kFloat));
    const int64_t experts = layers[0].weights->size(0);
    const Ints shape{rows.size(0), experts};
    if (logits.sizes() != shape || (shares && shares->sizes() != shape))
      fail("the router must give the shape {}", describe(shape));
    require(chosen_ > 0 && chosen_ <= experts, "k must be from 1 to the number of experts");
    // Among equals the first is chosen, which topk does not promise.
    const Tensor choices = logits.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, chosen_);
    Tensor weights =
        (shares ? shares->to(rows.scalar_type()) : logits.softmax(1, rows.scalar_type())).gather(1, choices);
    if (normalizes_) weights = weights / weights.sum(1, true);

    std::map<int64_t, Ints> places_by_expert;  // In the flattened choices.
    for (int64_t place = 0; const int64_t expert : to_ints(choices)) places_by_expert[expert].push_back(place++);
    Tensor y = at::zeros_like(rows);
    for (const auto& [expert, list] : places_by_expert) {
      const Tensor places = upload(int_tensor(list), x.device());
      const Tensor tokens = places.floor_divide(chosen_);
      const Tensor result = layers[1](inner(rows.index_select(0, tokens), layers, expert), expert);
      y.index_add_(0, tokens, result * weights.take(places).unsqueeze(1));
    }
    return y.view(x.sizes()).to(x.scalar_type());
  }

 private:
  Tensor inner(const Tensor& x, const Projections& layers, int64_t expert) const {
    Tensor y = layers[0](x, expert);
    if (activation_ == "swiglu") {
      if (layers[2].weights) return swiglu(y, layers[2](x, expert));
      // Files from before swiglu_fusion existed have their two halves interleaved.
      const Tensors halves = fusion_ == 2 ? y.unflatten(1, {2, -1}).unbind(1) : y.unflatten(1, {-1, 2}).unbind(2);
      return swiglu(halves[0], halves[1]);
    }
    if (activation_ == "gelu") y = at::gelu(y, "tanh");
    if (activation_ == "relu") y = y.relu();
    if (activation_ == "silu") y = at::silu(y);
    return layers[2].weights ? y * layers[2](x, expert) : y;
  }

  Tensor swiglu(const Tensor& gate, const Tensor& linear) const {
    const Tensor limited = gate.clamp_max(limit_);
    return limited * (limited * alpha_).sigmoid() * (linear.clamp(-limit_, limit_) + beta_);
  }

  int64_t chosen_;
  bool normalizes_;
  std::string activation_;
  int64_t fusion_;
  float alpha_;
  float beta_;
  float limit_;
};

OptionalTensor optional_input(const Call& call, size_t index) {
  return call.input(index).is_none() ? OptionalTensor{} : call.input(index).tensor();
}

Kernel real_experts(const Node& node) {
  return [experts = Experts(node)](Call& call) {
    Projections layers;
    for (size_t i = 0; i < layers.size(); ++i)
      layers[i] = {optional_input(call, 2 + 2 * i), optional_input(call, 3 + 2 * i)};
    call.set(0, experts(call.input(0).tensor(), call.input(1).tensor(), {}, layers));
  };
}

Kernel quantized_experts(const Node& node) {
  require(node.attr<std::string>("quant_type", "int") == "int", "only the quant_type int is supported");
  require(node.attr<int64_t>("weights_prepacked", 0) != 1,
          "weights that are packed for a particular GPU are not supported");
  std::array<int64_t, 3> bits{};
  for (size_t i = 0; i < bits.size(); ++i) {
    bits[i] = node.attr(text("fc{}_expert_weight_bits", i + 1), node.attr<int64_t>("expert_weight_bits", 4));
    require(bits[i] == 2 || bits[i] == 4 || bits[i] == 8, "the experts' weights must have 2, 4 or 8 bits");
  }
  return [experts = Experts(node), bits](Call& call) {
    constexpr size_t kFirstZeroPoints = 11;
    constexpr size_t kRouterWeights = 14;
    Projections layers;
    for (size_t i = 0; i < layers.size(); ++i) {
      layers[i] = {.weights = optional_input(call, 2 + 3 * i),
                   .bias = optional_input(call, 4 + 3 * i),
                   .scales = optional_input(call, 3 + 3 * i),
                   .zero_points = optional_input(call, kFirstZeroPoints + i),
                   .bits = bits[i]};
    }
    call.set(0, experts(call.input(0).tensor(), call.input(1).tensor(), optional_input(call, kRouterWeights), layers));
  };
}

}  // namespace

void add_microsoft_expert_ops(Registry& ops) {
  add_kernel(ops, kDomain + "MoE", real_experts);
  add_kernel(ops, kDomain + "QMoE", quantized_experts);
}

}  // namespace rushlight::ops
