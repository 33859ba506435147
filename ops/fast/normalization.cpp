// rushlight:Normalize: layer and RMS normalization over the last axis, whether a file names them or spells them out.
// Its inputs are x, the scale and the bias, as are those of rushlight:InstanceNormalization.
#include "ops/fast/image.h"
#include "ops/fast/patterns.h"

namespace rushlight::ops::fast {
namespace {

Patch normalize_node(const Node& replaced, Names inputs, bool centred, float epsilon, int64_t axis,
                     std::vector<Node> original, const GraphView& graph) {
  inputs.resize(3);
  Node fused = fused_node("Normalize", replaced, std::move(inputs),
                          {{"centred", {int64_t{centred}}}, {"epsilon", {epsilon}}, {"axis", {axis}}});
  attach_original(fused, std::move(original), graph);
  return Patch::replace_with(std::move(fused));
}

std::optional<Patch> lower_normalization(const Node& node, const GraphView& graph) {
  if (!node.has_input(1) || graph.element_type(node.inputs[0]) != ElementType::kFloat ||
      graph.element_type(node.inputs[1]) != ElementType::kFloat)
    return std::nullopt;
  if (node.has_output(1) || node.has_output(2)) return std::nullopt;
  return normalize_node(node, node.inputs, node.is("LayerNormalization"), node.attr("epsilon", 1e-5F),
                        node.attr<int64_t>("axis", -1), {node}, graph);
}

// The one axis of a ReduceMean that keeps it.
std::optional<int64_t> mean_axis(const Node* mean, const GraphView& graph) {
  if (!mean || !mean->flag("keepdims")) return std::nullopt;
  const Tensor* given = mean->has_input(1) ? graph.constant_tensor(mean->inputs[1]) : nullptr;
  const Ints axes = given ? to_ints(*given) : mean->attr<Ints>("axes", {});
  return axes.size() == 1 ? std::optional(axes[0]) : std::nullopt;
}

// d / sqrt(mean(d^2) + epsilon), or d times the reciprocal of that root, where d is x or x - mean(x).
std::optional<Patch> recognize_normalization(const Node& node, const GraphView& graph) {
  const std::string& deviation = node.inputs[0];
  std::vector<const Node*> chain{&node};  // Last to first.
  const auto follow = [&](const std::string& value, std::string_view op) {
    const Node* producer = graph.sole_producer(value, op);
    if (producer) chain.push_back(producer);
    return producer;
  };
  std::string root_value = node.inputs[1];
  if (node.is("Mul")) {
    const Node* inverse = follow(root_value, "Reciprocal");
    if (!inverse) inverse = follow(root_value, "Div");
    if (!inverse || (inverse->is("Div") && !is_number(graph, inverse->inputs[0], 1))) return std::nullopt;
    root_value = inverse->inputs.back();
  }
  const Node* root = follow(root_value, "Sqrt");
  const Node* sum = root ? follow(root->inputs[0], "Add") : nullptr;
  const std::optional<float> epsilon = sum ? scalar_constant(graph, sum->inputs[1]) : std::nullopt;
  if (!epsilon || node.opset < 7) return std::nullopt;
  const Node* variance = follow(sum->inputs[0], "ReduceMean");
  const std::optional<int64_t> axis = mean_axis(variance, graph);
  if (!axis) return std::nullopt;
  const Node* power = follow(variance->inputs[0], "Pow");
  const Node* square = power ? power : follow(variance->inputs[0], "Mul");
  if (!square || square->inputs[0] != deviation ||
      !(power ? is_number(graph, power->inputs[1], 2) : square->inputs[1] == deviation))
    return std::nullopt;

  const Node* difference = graph.producer(deviation);
  const Node* mean =
      difference && difference->is("Sub") ? graph.sole_producer(difference->inputs[1], "ReduceMean") : nullptr;
  const bool centred = mean && mean->inputs[0] == difference->inputs[0] && mean_axis(mean, graph) == axis &&
                       graph.uses(deviation) == (power ? 2U : 3U);
  if (centred) chain.insert(chain.end(), {difference, mean});
  std::vector<Node> original;
  for (const Node* step : chain | std::views::reverse) original.push_back(*step);
  return normalize_node(node, {centred ? mean->inputs[0] : deviation}, centred, *epsilon, *axis, std::move(original),
                        graph);
}

// A Mul by a constant vector becomes the scale, and then an Add of one the bias.
std::optional<Patch> absorb_affine(const Node& node, const GraphView& graph) {
  const size_t role = node.is("Mul") ? 1 : 2;
  for (const size_t side : {0, 1}) {
    const Node* producer = graph.sole_producer(node.inputs[side], kDomain + ":Normalize");
    const Tensor* vector = float_constant(graph, node.inputs[1 - side]);
    if (!producer || !vector || vector->dim() != 1 || producer->has_input(role) || producer->has_input(2) ||
        node.opset < 7)
      continue;
    Node fused = *producer;
    auto& original = std::get<Graph>(fused.attributes["original"].value);
    fused.inputs[role] = original.inputs[role].name = node.inputs[1 - side];
    fused.outputs = node.outputs;
    original.nodes.push_back(node);
    original.outputs = {{node.outputs[0]}};
    return Patch::replace_with(std::move(fused));
  }
  return std::nullopt;
}

// Over all spatial axes. An image or a signal between two convolutions has its channels innermost, and can stay so.
Tensor normalize_channels_last(const Tensor& x, bool centred, float epsilon, const float* scale = nullptr,
                               const float* bias = nullptr) {
  const Tensor y = allocate_channels_last(x.sizes());
  const int64_t channels = x.size(1);
  const int64_t pixels = x.numel() / x.size(0) / channels;
  const int64_t at_once =
      std::min<int64_t>(ceil_div(channels, simd::kMaxLanes * at::get_num_threads()), 4) * simd::kMaxLanes;
  const int64_t groups = ceil_div(channels, at_once);
  parallel_ranges(x.size(0) * groups, 2 * at_once * pixels, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % groups * at_once;
      const int64_t offset = task / groups * channels * pixels + first;
      simd::rows().normalize_columns(y.data_ptr<float>() + offset, floats(x) + offset, pixels, channels,
                                     std::min(at_once, channels - first), centred, epsilon,
                                     scale ? scale + first : nullptr, bias ? bias + first : nullptr);
    }
  });
  return y;
}

Tensor normalize_planes(const Tensor& x, float epsilon, const float* scale, const float* bias) {
  const Tensor y = allocate(x.sizes());
  const int64_t size = x.numel() / x.size(0) / x.size(1);
  parallel_ranges(x.size(0) * x.size(1), 2 * size, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      float* out = y.data_ptr<float>() + plane * size;
      simd::rows().normalize(out, floats(x) + plane * size, size, true, epsilon, nullptr, nullptr);
      const float factor = scale[plane % x.size(1)];
      const float shift = bias[plane % x.size(1)];
      if (factor == 1 && shift == 0) continue;  // As in an exported group normalization.
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) out[i] = out[i] * factor + shift;
    }
  });
  return y;
}

bool is_vector(const Value& value, int64_t size) {
  return is_float(value) && value.shape() == at::IntArrayRef(size) && value.tensor().is_contiguous();
}

Kernel normalize_instances(const Node& node, const Target& target) {
  return or_original(node, target, [epsilon = node.attr<float>("epsilon")](Call& call) {
    const Tensor& x = call.input(0).tensor();
    if (x.scalar_type() != at::kFloat || x.dim() < 3 || x.numel() == 0 || !is_vector(call.input(1), x.size(1)) ||
        !is_vector(call.input(2), x.size(1)))
      return false;
    const float* scale = floats(call.input(1).tensor());
    const float* bias = floats(call.input(2).tensor());
    call.set(0, !x.is_contiguous() && is_channels_last(x) ? normalize_channels_last(x, true, epsilon, scale, bias)
                                                          : normalize_planes(dense(x), epsilon, scale, bias));
    return true;
  });
}

Kernel normalize(const Node& node, const Target& target) {
  return or_original(
      node, target,
      [centred = node.flag("centred"), epsilon = node.attr<float>("epsilon"),
       axis = node.attr<int64_t>("axis")](Call& call) {
        if (!is_float(call.input(0))) return false;
        const Tensor& given = call.input(0).tensor();
        if (given.dim() == 0 || given.numel() == 0 || (axis != -1 && axis != given.dim() - 1)) return false;
        const int64_t width = given.size(-1);
        std::array<OptionalTensor, 2> affine;
        for (size_t i = 0; i < affine.size(); ++i) {
          const Value& vector = call.input(1 + i);
          if (vector.is_none()) continue;
          if (!is_vector(vector, width)) return false;
          affine[i] = vector.tensor();
        }
        if (!given.is_cpu()) {
          call.set(0, centred ? at::layer_norm(given, width, affine[0], affine[1], epsilon)
                              : at::rms_norm(given, width, affine[0], epsilon));
          if (!centred && affine[1]) call.set(0, call.output(0).tensor() + *affine[1]);
          return true;
        }
        const float* scale = floats(affine[0].value_or(Tensor{}));
        const float* bias = floats(affine[1].value_or(Tensor{}));
        if (given.dim() == 3 && !affine[0] && !affine[1] && !given.is_contiguous() && is_channels_last(given)) {
          call.set(0, normalize_channels_last(given, centred, epsilon));
          return true;
        }
        const Tensor x = dense(given);
        const Tensor y = allocate(x.sizes());
        const float* in = floats(x);
        auto* out = y.data_ptr<float>();
        parallel_ranges(x.numel() / width, 2 * width, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row)
            simd::rows().normalize(out + row * width, in + row * width, width, centred, epsilon, scale, bias);
        });
        call.set(0, y);
        return true;
      });
}

}  // namespace

void add_normalization(Registry& ops) {
  add_fused(ops, "Normalize", normalize);
  add_fused(ops, "InstanceNormalization", normalize_instances);
  add_cpu_rule(ops, wrap_in("InstanceNormalization", {"InstanceNormalization"}));
  add_float_rule(ops, {"lower_normalization",
                       Stage::kRecognize,
                       {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"},
                       lower_normalization});
  add_float_rule(ops, {"recognize_normalization", Stage::kRecognize, {"Div", "Mul"}, recognize_normalization});
  add_float_rule(ops, {"absorb_affine", Stage::kRecognize, {"Mul", "Add"}, absorb_affine});
}

}  // namespace rushlight::ops::fast
