// Dynamic quantization: the quantizer, and its integer product with the scaling that follows it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/fast/epilogue.h"
#include "ops/fast/product.h"
#include "ops/quantization.h"

namespace rushlight::ops::fast {
namespace {

// The constant of the Mul that `scales` is, if its other factor is `input_scale`.
const Tensor* weight_scale(const GraphView& graph, const std::string& scales, const std::string& input_scale) {
  const Node* product = graph.producer(scales);
  if (!product || !product->is("Mul") || std::ranges::count(product->inputs, input_scale) != 1) return nullptr;
  return float_constant(graph, product->inputs[product->inputs[0] == input_scale ? 1 : 0]);
}

// Cast(MatMulInteger(q, weights, zero_point, ...)) * (scale * constant), with q, scale and zero_point from one
// quantizer.
std::optional<Patch> lower_integer_product(const Node& node, const GraphView& graph) {
  for (const size_t side : {0, 1}) {
    const Node* cast = graph.sole_producer(node.inputs[side], "Cast");
    const Node* product = cast ? graph.sole_producer(cast->inputs[0], "MatMulInteger") : nullptr;
    const Node* quantizer = product ? graph.producer(product->inputs[0]) : nullptr;
    if (!quantizer || !quantizer->is("DynamicQuantizeLinear") || quantizer->outputs.size() != 3) continue;
    const Names& parts = quantizer->outputs;
    const Tensor* weights = graph.constant_tensor(product->inputs[1]);
    const Tensor* scale = weight_scale(graph, node.inputs[1 - side], parts[1]);
    const Tensor no_zero_point = at::zeros({}, at::kInt);
    const Tensor* zero_point = product->has_input(3) ? graph.constant_tensor(product->inputs[3]) : &no_zero_point;
    if (!weights || weights->dim() != 2 || weights->numel() == 0 || !is_integer(weights->scalar_type()) ||
        bit_width(weights->scalar_type()) != 8)
      continue;
    const auto is_by_column = [&](const Tensor* x) {
      return x && x->dim() <= 1 && (x->numel() == 1 || x->numel() == weights->size(1));
    };
    if (!is_by_column(scale) || !is_by_column(zero_point) ||
        graph.element_type(cast->outputs[0]) != ElementType::kFloat)
      continue;
    if (product->inputs[0] != parts[0] || !product->has_input(2) || product->inputs[2] != parts[2]) continue;
    return Patch::replace_with(fused_node("QuantizedLinear", node, parts,
                                          {{"weights", tensor_attribute(*weights)},
                                           {"scale", tensor_attribute(*scale)},
                                           {"zero_point", tensor_attribute(*zero_point)}}));
  }
  return std::nullopt;
}

class QuantizedLinear {
 public:
  explicit QuantizedLinear(const Node& node) : QuantizedLinear(node, signed_weights(node)) {}

  void operator()(Call& call) const {
    const Tensor& x = call.input(0).tensor();
    require(x.dim() > 0 && x.size(-1) == weights_.depth(), "the last axis of A must have size {}", weights_.depth());
    const int32_t zero_point = *call.input(2).tensor().const_data_ptr<uint8_t>();
    const float scale = *floats(call.input(1).tensor());
    std::vector<int32_t> offsets(column_sums_.size());
    Floats scales(scales_.size());
    std::ranges::transform(column_sums_, offsets.begin(),
                           [&](int32_t sum) { return static_cast<int32_t>(int64_t{sum} * zero_point); });
    std::ranges::transform(scales_, scales.begin(), [&](float factor) { return factor * scale; });

    const Tensor rows = dense(pad_constant(x, {0, -weights_.depth() & 3}));
    const Tensor row_sums =
        zero_points_.empty() ? Tensor{} : (x.sum(-1, false, at::kInt) - zero_point * weights_.depth()).contiguous();
    at::DimVector shape(x.sizes());
    shape.back() = weights_.columns();
    const Tensor y = allocate(shape);
    simd::Dequantization by{.offsets = offsets.data(), .scales = scales.data()};
    if (row_sums.defined())
      std::tie(by.zero_points, by.row_sums) = std::pair(zero_points_.data(), row_sums.const_data_ptr<int32_t>());
    call.set(0, epilogue_.apply(call, y, [&](const simd::Epilogue& steps) {
      multiply({rows.const_data_ptr(), x.numel() / weights_.depth(), rows.size(-1)}, weights_.panels(),
               {y.data_ptr<float>(), weights_.columns(), steps, by});
    }));
  }

 private:
  // Unsigned weights and their zero points both move down by 128.
  static Tensor signed_weights(const Node& node) {
    const Tensor weights = tensor_attr(node, "weights");
    return weights.scalar_type() == at::kByte ? weights.bitwise_xor(128).view(at::kChar) : weights;
  }

  QuantizedLinear(const Node& node, const Tensor& weights) : weights_(weights), epilogue_(node) {
    const int64_t shift = tensor_attr(node, "weights").scalar_type() == at::kByte ? 128 : 0;
    const Tensor zero_points = tensor_attr(node, "zero_point").to(at::kInt) - shift;
    if (zero_points.any().item<bool>()) zero_points_ = by_column<int32_t>(zero_points);
    scales_ = by_column<float>(tensor_attr(node, "scale"));
    column_sums_.resize(scales_.size());
    const Tensor rows = weights.contiguous();
    const int64_t columns = rows.size(1);
    for (const auto* row = rows.const_data_ptr<int8_t>(); row != rows.const_data_ptr<int8_t>() + rows.numel();
         row += columns) {
      int32_t* sums = column_sums_.data();
#pragma omp simd
      for (int64_t n = 0; n < columns; ++n) sums[n] += row[n];
    }
  }

  // Padded, so that the last vector can be read whole.
  template <class T>
  std::vector<T> by_column(const Tensor& values) const {
    const Tensor padded = pad_constant(values.expand({weights_.columns()}), {0, simd::kMaxLanes});
    return {padded.const_data_ptr<T>(), padded.const_data_ptr<T>() + padded.numel()};
  }

  Weights weights_;
  Epilogue epilogue_;
  std::vector<int32_t> column_sums_;
  std::vector<int32_t> zero_points_;
  Floats scales_;
};

bool quantize_dynamically(Call& call) {
  if (!is_float(call.input(0))) return false;
  const Tensor x = dense(call.input(0).tensor());
  const float* data = floats(x);
  std::mutex mutex;
  std::pair<float, float> range;
  bool has_nan = false;
  parallel_ranges(x.numel(), 1, [&](int64_t begin, int64_t end) {
    const auto [low, high] = simd::rows().range(data + begin, end - begin);
    const std::scoped_lock lock(mutex);
    range = {std::min(range.first, low), std::max(range.second, high)};
    has_nan |= std::isnan(low);
  });
  if (has_nan) return false;
  const std::pair<float, uint8_t> parameters = dynamic_parameters(range.first, range.second);
  const Tensor y = allocate(x.sizes(), at::kByte);
  parallel_ranges(x.numel(), 1, [&](int64_t begin, int64_t end) {
    simd::rows().quantize(y.data_ptr<uint8_t>() + begin, data + begin, end - begin, parameters.first,
                          parameters.second);
  });
  call.set(0, y);
  call.set(1, at::scalar_tensor(parameters.first, at::kFloat));
  call.set(2, at::scalar_tensor(parameters.second, at::kByte));
  return true;
}

}  // namespace

void add_quantized(Registry& ops) {
  add_fused(ops, "QuantizedLinear", [](const Node& node) -> Kernel { return QuantizedLinear(node); });
  add_fused(ops, "DynamicQuantize", [](const Node& node, const Target& target) {
    return or_original(node, target, quantize_dynamically);
  }).output_type = [](const Node&, size_t output, const GraphView&) {
    return output == 1 ? ElementType::kFloat : ElementType::kUInt8;
  };
  add_cpu_rule(ops, {"lower_integer_product", Stage::kLower, {"Mul"}, lower_integer_product});
  add_cpu_rule(ops, wrap_in("DynamicQuantize", {"DynamicQuantizeLinear"}));
}

}  // namespace rushlight::ops::fast
