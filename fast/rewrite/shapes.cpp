// What rules may know of the shapes of values. A claim here must hold in every run in which the node succeeds, so
// each function follows the plain kernel, which is more lenient than the standard. An operator that is not listed
// leaves its outputs unknown.
#include <algorithm>

#include "fast/rewrite/rules.h"
#include "rushlight/schema.h"

namespace rushlight::fast {
namespace {

using Sizes = at::DimVector;
constexpr int64_t kFree = KnownShape::kFree;
// A longer list of sizes is no shape that a real model has.
constexpr int64_t kHighestRank = 64;

// A node whose inputs all have a known rank.
struct Operands {
  const Node& node;
  const GraphView& graph;

  Sizes operator[](size_t index) const {
    require(node.has_input(index), "input {} is omitted", index);
    return graph.shape(node.inputs[index]).sizes.value_or(Sizes{});
  }
  // A list that is a constant input or, in older opsets, an attribute.
  std::optional<Ints> list(size_t index, std::string_view key) const {
    if (!node.has_input(index)) return node.optional_attr<Ints>(key);
    const Tensor* constant = graph.constant_tensor(node.inputs[index]);
    return constant && constant->numel() <= kHighestRank ? std::optional(to_ints(*constant)) : std::nullopt;
  }
};

size_t position(int64_t axis, const Sizes& sizes) {
  return static_cast<size_t>(normalize_axis(axis, std::ssize(sizes)));
}

KnownShape of_rank(int64_t rank) {
  return rank < 0 || rank > kHighestRank ? KnownShape{} : KnownShape{Sizes(static_cast<size_t>(rank), kFree)};
}

// kFree unless all are known.
int64_t product(at::IntArrayRef sizes) { return std::ranges::contains(sizes, kFree) ? kFree : element_count(sizes); }

// A free size is either 1 or equal to the other.
Sizes broadcast(Sizes a, Sizes b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = a[a.size() - b.size() + i];
    if (size == 1 || (size == kFree && b[i] != 1)) size = b[i];
  }
  return a;
}

KnownShape like_input(const Operands& in) { return {in[0]}; }

KnownShape rank_of_input(const Operands& in) { return of_rank(std::ssize(in[0])); }

KnownShape pointwise(const Operands& in) {
  if (in.node.opset < 7 && in.node.inputs.size() > 1) return {};
  Sizes sizes = in[0];
  for (size_t i = 1; i < in.node.inputs.size(); ++i) {
    if (!in.node.has_input(i) || (in.node.is("Clip") && product(in[i]) == 1)) continue;
    if (in.node.is("Clip")) return {};
    sizes = broadcast(sizes, in[i]);
  }
  return {sizes};
}

KnownShape with_last(Sizes sizes, int64_t size) {
  sizes[position(-1, sizes)] = size;
  return {sizes};
}

KnownShape matmul(const Operands& in) {
  const Sizes a = in[0];
  const Sizes b = in[1];
  if (a.size() < 2 || b.size() < 2) return {};
  Sizes sizes = broadcast({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2});
  sizes.append({a[a.size() - 2], b.back()});
  return {sizes};
}

KnownShape gemm(const Operands& in) {
  if (in[0].size() != 2 || in[1].size() != 2 || (in.node.has_input(2) && in[2].size() > 2)) return {};
  return {Sizes{in[0][in.node.flag("transA") ? 1 : 0], in[1][in.node.flag("transB") ? 0 : 1]}};
}

// The window is slid only if all its input's sizes are known.
KnownShape windowed(const Sizes& x, int64_t channels, const std::function<Geometry()>& slide) {
  require(x.size() > 2, "it takes an image");
  Sizes sizes = x;
  std::ranges::fill(sizes, kFree);
  if (product(at::IntArrayRef(x).slice(1)) != kFree) std::ranges::copy(slide().output, sizes.begin() + 2);
  std::tie(sizes[0], sizes[1]) = std::pair(x[0], channels);
  return {sizes};
}

KnownShape convolved(const Sizes& x, const Convolution& convolution, at::IntArrayRef weights, bool is_transposed) {
  if (weights.size() != x.size() || x.size() < 3 || product(weights) == kFree) return of_rank(std::ssize(x));
  return windowed(x, is_transposed ? element_count({weights[1], convolution.groups}) : weights[0], [&] {
    return is_transposed ? convolution.transposed_geometry(x, weights) : convolution.geometry(x, weights);
  });
}

KnownShape conv(const Operands& in) {
  return convolved(in[0], Convolution(in.node), in[in.node.is("QLinearConv") ? 3 : 1], in.node.is("ConvTranspose"));
}

KnownShape pool(const Operands& in) {
  const Sizes x = in[0];
  return windowed(x, x[position(1, x)], [&] { return Window(in.node).over(x); });
}

KnownShape global_pool(const Operands& in) {
  Sizes sizes = in[0];
  std::ranges::fill(sizes | std::views::drop(2), 1);
  return {sizes};
}

KnownShape without(Sizes sizes, const Ints& axes) {
  Ints removed = normalize_axes(axes, std::ssize(sizes));
  std::ranges::sort(removed, std::greater{});
  for (const int64_t axis : removed) sizes.erase(sizes.begin() + axis);
  return {sizes};
}

KnownShape reduction(const Operands& in) {
  const std::optional<Ints> axes = in.list(1, "axes");
  if (!axes || axes->empty()) return in.node.flag("keepdims") ? rank_of_input(in) : KnownShape{};
  Sizes sizes = in[0];
  if (!in.node.flag("keepdims")) return without(sizes, *axes);
  for (const int64_t axis : *axes) sizes[position(axis, sizes)] = 1;
  return {sizes};
}

KnownShape squeeze(const Operands& in) {
  const std::optional<Ints> axes = in.list(1, "axes");
  return axes && !axes->empty() ? without(in[0], *axes) : KnownShape{};
}

KnownShape unsqueeze(const Operands& in) {
  const std::optional<Ints> axes = in.list(1, "axes");
  if (!axes) return {};
  Sizes sizes = in[0];
  Ints added = normalize_axes(*axes, std::ssize(sizes) + std::ssize(*axes));
  std::ranges::sort(added);
  for (const int64_t axis : added) sizes.insert(sizes.begin() + axis, 1);
  return {sizes};
}

KnownShape transpose(const Operands& in) {
  const Sizes x = in[0];
  const auto* order = in.node.find_attr<Ints>("perm");
  if (!order) return {Sizes(x.rbegin(), x.rend())};
  Sizes sizes;
  for (const int64_t axis : *order) sizes.push_back(x[position(axis, x)]);
  return {sizes};
}

// The shape that an input spells. Exporters concatenate it from constants and from sizes that are read in the run.
KnownShape spelled(const Operands& in, size_t index) {
  const KnownShape whole = of_rank(product(in[index]));
  const Node* concat = in.graph.producer(in.node.inputs[index]);
  if (!whole.sizes || in[index].size() != 1) return {};
  Sizes sizes;
  for (const std::string& part : concat && concat->is("Concat") ? concat->inputs : Names{in.node.inputs[index]}) {
    if (const Tensor* constant = in.graph.constant_tensor(part)) {
      for (const int64_t size : to_ints(*constant)) sizes.push_back(std::max(size, kFree));
    } else {
      sizes.append(static_cast<size_t>(std::max<int64_t>(in.graph.shape(part).size(0), 0)), kFree);
    }
  }
  return sizes.size() == whole.sizes->size() ? KnownShape{sizes} : whole;
}

KnownShape reshape(const Operands& in) {
  KnownShape shape = in.node.opset >= 5 ? spelled(in, 1) : KnownShape{};
  if (!shape.sizes) return shape;
  Sizes& sizes = *shape.sizes;
  std::ranges::replace(sizes, 0, kFree);
  // One size that is not spelled out is what the others leave of the elements.
  const std::optional<Sizes>& given = in.graph.shape(in.node.inputs[0]).sizes;
  if (given && product(*given) != kFree && std::ranges::count(sizes, kFree) == 1) {
    int64_t& rest = *std::ranges::find(sizes, kFree);
    rest = 1;  // So that the product is that of the others.
    rest = product(*given) / product(sizes);
  }
  return shape;
}

KnownShape expand(const Operands& in) {
  const KnownShape shape = spelled(in, 1);
  return shape.sizes ? KnownShape{broadcast(in[0], *shape.sizes)} : shape;
}

KnownShape flatten(const Operands& in) {
  const Sizes x = in[0];
  const auto given = in.node.attr<int64_t>("axis");
  const size_t axis = given == std::ssize(x) ? x.size() : position(given, x);
  return {Sizes{product(at::IntArrayRef(x).slice(0, axis)), product(at::IntArrayRef(x).slice(axis))}};
}

// A part without elements may have any sizes, so only those count that all parts share.
KnownShape concat(const Operands& in) {
  Sizes sizes = in[0];
  const size_t axis = position(in.node.attr<int64_t>("axis", 1), sizes);
  int64_t total = 0;
  for (size_t i = 0; i < in.node.inputs.size(); ++i) {
    const Sizes part = in[i];
    if (part.size() != sizes.size()) return {};
    total = total != kFree && product(part) > 0 ? total + part[axis] : kFree;
    for (size_t k = 0; k < sizes.size(); ++k) sizes[k] = sizes[k] == part[k] ? part[k] : kFree;
  }
  sizes[axis] = total;
  return {sizes};
}

KnownShape split(const Operands& in) {
  Sizes sizes = in[0];
  sizes[position(in.node.attr<int64_t>("axis", 0), sizes)] = kFree;
  return {sizes};
}

KnownShape slice(const Operands& in) {
  const std::optional<Ints> starts = in.list(1, "starts");
  const std::optional<Ints> ends = in.list(2, "ends");
  std::optional<Ints> axes = in.list(3, "axes");
  if (!axes && starts && !in.node.has_input(3)) axes = axis_range(0, std::ssize(*starts));
  if (!axes || axes->empty()) return rank_of_input(in);
  const bool steps_by_one = !in.node.has_input(4) || in.list(4, "steps") == Ints(axes->size(), 1);
  const bool is_known =
      steps_by_one && starts && ends && starts->size() == axes->size() && ends->size() == axes->size();
  Sizes sizes = in[0];
  for (size_t i = 0; i < axes->size(); ++i) {
    int64_t& size = sizes[position((*axes)[i], sizes)];
    const auto clamped = [&](int64_t index) { return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size); };
    size = is_known && size != kFree ? std::max<int64_t>(clamped((*ends)[i]) - clamped((*starts)[i]), 0) : kFree;
  }
  return {sizes};
}

KnownShape gather(const Operands& in) {
  Sizes sizes = in[0];
  const Sizes indices = in[1];
  sizes.insert(sizes.erase(sizes.begin() + position(in.node.attr<int64_t>("axis"), sizes)), indices.begin(),
               indices.end());
  return {sizes};
}

KnownShape shape(const Operands& in) {
  const int64_t rank = std::ssize(in[0]);
  const auto clamped = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  return {Sizes{std::max<int64_t>(clamped(in.node.attr("end", rank)) - clamped(in.node.attr<int64_t>("start", 0)), 0)}};
}

KnownShape layer_output(const Layer& layer, const Sizes& x) {
  if (const Conv* form = layer.as<Conv>())
    return convolved(x, form->convolution, layer.weights.sizes(), form->is_transposed);
  return layer.as<ChannelAffine>() ? KnownShape{x} : with_last(x, layer.channels());
}

// Any layer, or a chain of them.
KnownShape layers(const Operands& in) {
  const std::vector<Layer> chain = layers_in(&in.node);
  const bool has_residual = chain.back().epilogue.has_residual;
  const bool takes_images = !chain[0].as<Linear>() && !chain[0].integers;
  const bool has_parts = takes_images && in.node.inputs.size() > (has_residual ? 2 : 1);
  // The parts of a convolution's input have the rank of its weights.
  KnownShape result = !has_parts            ? like_input(in)
                      : chain[0].as<Conv>() ? of_rank(chain[0].weights.dim())
                                            : KnownShape{};
  for (const Layer& layer : chain) result = result.sizes ? layer_output(layer, *result.sizes) : result;
  return result.sizes && has_residual ? KnownShape{broadcast(*result.sizes, in[in.node.inputs.size() - 1])} : result;
}

// Any of the inputs may raise the rank of the scores.
KnownShape spelled_attention(const Operands& in) {
  using enum SpelledAttention::Input;
  if (std::min({in[kQuery].size(), in[kKeys].size(), in[kValues].size()}) < 2 || in.node.has_input(kKeyShape))
    return {};
  size_t rank = 0;
  for (size_t i = 0; i < in.node.inputs.size(); ++i) rank = std::max(rank, in.node.has_input(i) ? in[i].size() : 0);
  return with_last(Sizes(rank, kFree), in[kValues].back());
}

KnownShape normalize(const Operands& in) {
  const bool may_widen = (in.node.has_input(1) || in.node.has_input(2)) && !in[0].empty();
  return may_widen ? with_last(in[0], in[in.node.has_input(1) ? 1 : 2].back()) : like_input(in);
}

// `infer` gives the shape of so many outputs. It is asked only if the inputs from `needed` on have known ranks.
void set_shapes(Registry& ops, const Names& names, KnownShape (*infer)(const Operands&), size_t outputs = 1,
                size_t needed = 0) {
  for (const std::string& name : names) {
    ops.set_output_shape(name, [=](const Node& node, size_t output, const GraphView& graph) {
      const auto has_rank = [&](const std::string& input) { return input.empty() || graph.shape(input).sizes; };
      const bool is_asked = output < outputs && std::ranges::all_of(node.inputs | std::views::drop(needed), has_rank);
      return is_asked ? infer({node, graph}) : KnownShape{};
    });
  }
}

}  // namespace

void add_shape_inference(Registry& ops) {
  for (const simd::PointwiseFunction& function : simd::pointwise_functions()) {
    const Node node{.op_type = std::string(function.name), .opset = newest_opset("").value_or(0)};
    if (ops.find(node)) set_shapes(ops, {node.op_type}, pointwise);
  }
  set_shapes(ops, {"Log", "Mean", "Mod", "Pow", "Softplus"}, pointwise);
  set_shapes(ops,
             {"BatchNormalization",
              "Cast",
              "CastLike",
              "CumSum",
              "DequantizeLinear",
              "Dropout",
              "GroupNormalization",
              "Identity",
              "InstanceNormalization",
              "LayerNormalization",
              "LogSoftmax",
              "LRN",
              "QuantizeLinear",
              "RMSNormalization",
              "ScatterElements",
              "ScatterND",
              "SimplifiedLayerNormalization",
              "Softmax",
              "Trilu",
              kDomain + ":Dequantize",
              kDomain + ":Flip",
              kDomain + ":Gate",
              kDomain + ":Quantize",
              kDomain + ":RoundToHalf"},
             like_input);
  ops.set_output_shape("DynamicQuantizeLinear", [](const Node& node, size_t output, const GraphView& graph) {
    return output == 0 ? graph.shape(node.inputs[0]) : of_rank(0);
  });
  set_shapes(ops, {"Pad", "Resize", "Tile", "Upsample"}, rank_of_input);
  set_shapes(ops, {"MatMul", "MatMulInteger"}, matmul);
  set_shapes(ops, {"Gemm"}, gemm);
  set_shapes(ops, {"com.microsoft:MatMulNBits"},
             [](const Operands& in) { return with_last(in[0], in.node.attr<int64_t>("N")); });
  set_shapes(ops, {"Conv", "ConvInteger", "ConvTranspose", "QLinearConv"}, conv);
  set_shapes(ops, {"AveragePool", "MaxPool"}, pool);
  set_shapes(ops, {"GlobalAveragePool", "GlobalMaxPool"}, global_pool);
  set_shapes(ops, {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}, reduction);
  set_shapes(ops, {"Squeeze"}, squeeze);
  set_shapes(ops, {"Unsqueeze"}, unsqueeze);
  set_shapes(ops, {"Transpose"}, transpose);
  set_shapes(ops, {"Reshape"}, reshape, 1, 1);
  set_shapes(ops, {"Expand"}, expand);
  set_shapes(ops, {"ConstantOfShape"}, [](const Operands& in) { return spelled(in, 0); });
  set_shapes(ops, {"Range"}, [](const Operands&) { return of_rank(1); });
  set_shapes(ops, {"Flatten"}, flatten);
  set_shapes(ops, {"Concat"}, concat);
  set_shapes(ops, {"Split"}, split, SIZE_MAX);
  set_shapes(ops, {"Slice"}, slice);
  set_shapes(ops, {"Gather"}, gather);
  set_shapes(ops, {"Shape"}, shape);
  for (const char* name :
       {"ChannelAffine", "Conv", "ConvTranspose", "Linear", "QuantizedConv", "QuantizedLinear", "SeparableConv"})
    set_shapes(ops, {kDomain + ":" + name}, layers);
  set_shapes(ops, {kDomain + ":Attention"}, spelled_attention);
  set_shapes(ops, {kDomain + ":Normalize"}, normalize);
}

}  // namespace rushlight::fast
