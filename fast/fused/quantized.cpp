// The operators that take or give bytes.
#include "fast/fused/epilogue.h"
#include "fast/fused/operators.h"
#include "kernels/conv/byte_convolver.h"
#include "kernels/pointwise/bytes.h"
#include "ops/quantization.h"

namespace rushlight::fast {
namespace {

using simd::Output;

at::ScalarType dtype_given_by(const Integers& integers) {
  return integers.gives == Output::kBytes ? at::kByte : integers.gives == Output::kIntegers ? at::kInt : at::kFloat;
}

Tensor scale_of(const Integers& integers) {
  return integers.scale.defined() ? integers.scale : at::ones({}, at::kFloat);
}

// All that a layer of integers does around its kernel.
class IntegerLayer {
 public:
  explicit IntegerLayer(const Layer& layer) : integers_(*layer.integers), epilogue_(in_steps(layer)) {}

  at::ScalarType dtype() const { return dtype_given_by(integers_); }

  // Has `multiply(bytes, destination)` write `y`, whose channels are innermost.
  template <class Multiply>
  Tensor operator()(const Call& call, const Tensor& y, int64_t channels, const Multiply& multiply) const {
    const Tensor& x = call.input(Integers::kBytes).tensor();
    const bool is_signed = x.scalar_type() == at::kChar;
    require(is_signed || x.scalar_type() == at::kByte, "the input must be int8 or uint8");
    simd::Quantization input = integers_.input;
    if (const Value& scale = call.input(Integers::kScale); !scale.is_none()) input.scale = *floats(scale.tensor());
    if (const Value& zero_point = call.input(Integers::kZeroPoint); !zero_point.is_none()) {
      require(zero_point.tensor().dtype() == x.dtype(), "the input and its zero point must have one type");
      input.zero_point =
          is_signed ? *zero_point.tensor().const_data_ptr<int8_t>() : *zero_point.tensor().const_data_ptr<uint8_t>();
    }
    const simd::IntegerScaling scaling{
        input.zero_point + (is_signed ? kHalfOfAByte : 0), input.scale / integers_.output.scale,
        simd::Levels::of(integers_.output, epilogue_.steps().low, epilogue_.steps().high)};
    return epilogue_.apply(call, y, [&](const simd::Epilogue& steps) {
      multiply(is_signed ? flip_signedness(x) : x,
               Destination{y.data_ptr(), channels, steps, integers_.gives, &scaling});
    });
  }

 private:
  static Epilogue in_steps(const Layer& layer) {
    Epilogue epilogue = layer.epilogue;
    if (epilogue.bias.defined()) epilogue.bias = epilogue.bias / layer.integers->output.scale;
    return epilogue;
  }

  Integers integers_;
  BoundEpilogue epilogue_;
};

Kernel quantized_linear(const Node& node) {
  const Layer& layer = *details_of<Layer>(&node);
  return [matrix = QuantizedWeights(layer.weights, scale_of(*layer.integers), layer.integers->zero_point),
          around = IntegerLayer(layer), rank = layer.as<Linear>()->rank](Call& call) {
    const Weights& weights = matrix.weights();
    const Tensor y =
        allocate(product_shape(call.input(0).tensor(), weights.depth(), weights.columns(), rank), around.dtype());
    call.set(0, around(call, y, weights.columns(), [&](const Tensor& x, Destination destination) {
               const simd::IntegerScaling scaling = matrix.completed(*destination.scaling);
               destination.scaling = &scaling;
               weights.multiply(x, destination);
             }));
  };
}

Kernel quantized_conv(const Node& node) {
  const Layer& layer = *details_of<Layer>(&node);
  const Conv& conv = *layer.as<Conv>();
  return [convolver = ByteConvolver(layer.weights, scale_of(*layer.integers), layer.integers->zero_point,
                                    conv.convolution.groups, conv.is_dilated),
          around = IntegerLayer(layer), convolution = conv.convolution, weight_shape = layer.weights.sizes().vec(),
          prepared = PerShape<ByteConvolver::Prepared>()](Call& call) {
    const at::IntArrayRef shape = call.input(0).shape();
    const auto plan =
        prepared.get(shape, [&] { return convolver.prepare(shape, convolution.geometry(shape, weight_shape)); });
    const Tensor y = allocate_channels_last(plan->output_shape, around.dtype());
    call.set(0, around(call, y, y.size(1),
                       [&](const Tensor& x, const Destination& destination) { convolver(x, destination, *plan); }));
  };
}

// These two kernels say what the nodes mean. They mostly run as steps of a stream instead.
Kernel quantize_to_uint8(const Node& node) {
  return [by = *details_of<Quantize>(&node)](const Tensor& x) {
    return quantize(x / at::scalar_tensor(by.scale, at::kFloat), at::scalar_tensor(by.zero_point, at::kFloat),
                    at::kByte);
  };
}

Kernel dequantize_uint8(const Node& node) {
  return [by = *details_of<Dequantize>(&node)](const Tensor& x) {
    require(x.scalar_type() == at::kByte, "the input must have the type of its zero point");
    return (x.to(at::kFloat) - by.zero_point) * by.scale;
  };
}

Kernel flip(const Node& node) {
  return [from = node.attr<int64_t>("to") == static_cast<int64_t>(ElementType::kUInt8) ? at::kChar
                                                                                       : at::kByte](const Tensor& x) {
    require(x.scalar_type() == from, "the input must have the type of its zero point");
    return flip_signedness(x);
  };
}

bool takes_only_bytes(const Call& call) {
  for (size_t i = 0; i < call.input_count(); ++i) {
    if (call.input(i).element_type() != ElementType::kUInt8) return false;
  }
  return true;
}

// Dequantize twice, Add, perhaps Relu, and Quantize.
std::optional<simd::ByteSum> as_byte_sum(const Graph& graph) {
  // With larger factors, the offset would cancel too many of a float's digits.
  constexpr float kLargestFactor = 256;
  const std::vector<Node>& nodes = graph.nodes;
  const bool rectifies = nodes.size() == 5 && nodes[3].is("Relu");
  if (graph.inputs.size() != 2 || (nodes.size() != 4 && !rectifies) || !nodes[2].is("Add")) return std::nullopt;
  const auto* a = details_of<Dequantize>(&nodes.front());
  const auto* b = details_of<Dequantize>(&nodes[1]);
  const auto* to = details_of<Quantize>(&nodes.back());
  if (!a || !b || !to || nodes[1].inputs[0] != graph.inputs[1].name ||
      std::max(a->scale, b->scale) > kLargestFactor * to->scale)
    return std::nullopt;
  const float a_factor = a->scale / to->scale;
  const float b_factor = b->scale / to->scale;
  const auto offset = static_cast<float>(-double{a_factor} * a->zero_point - double{b_factor} * b->zero_point);
  return simd::ByteSum{a_factor, b_factor, offset, simd::Levels::of(*to, rectifies ? 0 : -HUGE_VALF)};
}

}  // namespace

Attempt on_bytes_alone(const Graph& graph, const Target& target) {
  if (const std::optional<simd::ByteSum> sum = as_byte_sum(graph)) {
    return [sum = *sum](Call& call) {
      return takes_only_bytes(call) &&
             set_if_defined(call, add_bytes(call.input(0).tensor(), call.input(1).tensor(), sum));
    };
  }
  const auto is_scalar = [](const Constant& constant) { return constant.value.shape().empty(); };
  if (graph.inputs.size() != 1 || graph.inputs[0].type.element != ElementType::kUInt8 ||
      !details_of<Quantize>(&graph.nodes.back()) || !std::ranges::all_of(graph.initializers, is_scalar))
    return nullptr;
  Context context;
  const Tensor table =
      Plan(graph, target).run({at::arange(UINT8_MAX + 1, at::kInt).to(at::kByte)}, context)[0].tensor();
  return [table](Call& call) {
    return takes_only_bytes(call) && set_if_defined(call, look_up(call.input(0).tensor(), table));
  };
}

void add_fused_quantization(Registry& ops) {
  const auto layer_type = [](const Node& node, size_t, const GraphView&) {
    return element_type_of(dtype_given_by(*details_of<Layer>(&node)->integers));
  };
  add_fused(ops, "QuantizedLinear", quantized_linear).output_type = layer_type;
  add_fused(ops, "QuantizedConv", quantized_conv).output_type = layer_type;
  add_fused(ops, "Quantize", quantize_to_uint8).output_type = [](const Node&, size_t, const GraphView&) {
    return ElementType::kUInt8;
  };
  add_fused(ops, "Dequantize", dequantize_uint8);
  add_fused(ops, "Flip", flip).output_type = nullptr;  // Its attribute "to" says it.
}

}  // namespace rushlight::fast
