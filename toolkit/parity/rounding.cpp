#include "toolkit/parity/rounding.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "rushlight/memory.h"
#include "toolkit/randomness.h"

namespace rushlight::parity {
namespace {

using Kind = Arithmetic::Kind;

// Each list starts and ends with a space.
constexpr std::string_view kExact =
    " Abs And ArgMax ArgMin ArrayFeatureExtractor Binarizer BitCast Cast CastLike CastMap CategoryMapper Ceil "
    "CenterCropPad Clip Compress Concat ConcatFromSequence Constant ConstantOfShape Crop DepthToSpace DictVectorizer "
    "Dropout Equal Expand EyeLike FeatureVectorizer Flatten Floor Gather GatherElements GatherND GlobalMaxPool "
    "Greater GreaterOrEqual Hardmax Identity Imputer IsInf IsNaN LabelEncoder Less LessOrEqual Max MaxPool MaxUnpool "
    "Min Neg NonZero Not OneHot OneHotEncoder Optional OptionalGetElement Or Pack Pad ReduceMax ReduceMin Relu "
    "Reshape ReverseSequence Round SequenceAt SequenceConstruct SequenceErase SequenceInsert Shape Sign Size Slice "
    "SpaceToDepth Split SplitToSequence Squeeze TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique "
    "Unpack Unsqueeze Where Xor ZipMap ";
constexpr std::string_view kBasic =
    " Add DequantizeLinear DequantizePacked Div LeakyRelu Mean Mod Mul PRelu Pow QuantizeLinear Range Reciprocal "
    "Scaler Scatter ScatterElements ScatterND Shrink Sqrt Sub Sum ";
constexpr std::string_view kLabelling =
    " ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual LinearClassifier MaxPool NonMaxSuppression NonZero "
    "SVMClassifier TopK TreeEnsembleClassifier Unique ";
constexpr std::string_view kPointwiseActivations =
    " Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Cosh Elu Erf Expm1 FastGelu GeGLU Gelu HardSigmoid HardSwish "
    "Log Log1p Mish QuickGelu Selu Sigmoid Sin Sinh Softplus Softsign SwiGLU Swish Tan Tanh ";
constexpr std::string_view kOtherActivations =
    " GRU If LSTM LinearClassifier LogCumSumExp LogSoftmax Loop RNN ReduceLogSum ReduceLogSumExp SVMClassifier Scan "
    "SequenceMap SoftmaxCrossEntropyLoss TreeEnsembleClassifier ";
constexpr std::string_view kSummingProducts = " CumSum Einsum Gemm MatMul ReduceSum ";
constexpr std::string_view kSampling = " AffineGrid DeformConv GridSample Resize RoiAlign Upsample ";
constexpr std::string_view kJumping =
    " Binarizer Ceil DynamicQuantizeLSTM DynamicQuantizeMatMul Floor Hardmax LabelEncoder Mod OneHotEncoder Round "
    "Shrink Sign ThresholdedRelu TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ";

bool is_among(const Node& node, std::string_view list) { return list.contains(" " + node.op_type + " "); }

bool has_in_name(const Node& node, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return node.op_type.contains(word); });
}

// Dividing by a power of two rounds nothing, so a half is then truly a half, and must go to the even side.
bool divides_exactly(const Node& node, const std::vector<Value>& inputs) {
  if (!node.is("QuantizeLinear") || !is_real(inputs[1])) return false;
  return (std::get<0>(inputs[1].tensor().frexp()) == 0.5).all().item<bool>();
}

// About how many terms one result sums.
double terms_of(const Node& node, const std::vector<Value>& inputs) {
  if (inputs.empty() || !inputs[0].is_tensor() || inputs[0].tensor().numel() == 0) return 1;
  const Tensor& x = inputs[0].tensor();
  const auto count = static_cast<double>(x.numel());
  const std::string& op = node.op_type;
  if (node.domain == "ai.onnx.ml") {
    const auto* trees = node.find_attr<Ints>("nodes_treeids");
    const auto* weights = node.find_attr<Floats>("coefficients");
    // Votes of one sign add up, so their sum rounds more than a random walk would.
    return 16 * static_cast<double>(trees && !trees->empty() ? std::ranges::max(*trees) + 1
                                    : weights                ? std::ssize(*weights)
                                                             : 16);
  }
  if (op.contains("Conv")) {
    const size_t position = op == "QLinearConv" ? 3 : 1;
    if (position >= inputs.size() || !inputs[position].is_tensor()) return 1;
    const Tensor& weights = inputs[position].tensor();
    return static_cast<double>(weights.numel()) /
           std::max(static_cast<double>(weights.size(op == "ConvTranspose" ? 1 : 0)), 1.0);
  }
  const bool spans_image = op.starts_with("Global") || op == "InstanceNormalization" || op == "GroupNormalization";
  if (spans_image && x.dim() > 2) return count / static_cast<double>(x.size(0) * x.size(1));
  if (op.starts_with("Reduce")) {
    const Ints axes =
        inputs.size() > 1 && inputs[1].is_tensor() ? to_ints(inputs[1].tensor()) : node.attr<Ints>("axes", {});
    double terms = axes.empty() ? count : 1;
    for (const int64_t axis : axes) terms *= axis >= -x.dim() && axis < x.dim() ? static_cast<double>(x.size(axis)) : 1;
    return terms;
  }
  if (x.dim() == 0 || op == "BatchNormalization" || op == "Exp") return 1;
  return static_cast<double>(op == "MatMul" ? x.size(-1) : std::ranges::max(x.sizes()));
}

// A number in [-1, 1) that the bits of `value` and the seed decide.
template <class Real>
float draw(Real value, uint32_t seed) {
  uint32_t bits = std::bit_cast<uint32_t>(static_cast<float>(value)) ^ seed;
  bits = (bits ^ (bits >> 16)) * 0x7FEB352DU;
  bits = (bits ^ (bits >> 15)) * 0x846CA68BU;
  return static_cast<float>(static_cast<int32_t>(bits ^ (bits >> 16))) * 0x1p-31F;
}

template <class Real, class Function>
Tensor map_as(const Tensor& x, uint64_t seed, const Function& function) {
  const Tensor source = x.to(c10::CppTypeToScalarType<Real>::value).contiguous();
  Tensor result = allocate(x.sizes(), source.scalar_type());
  const auto key = static_cast<uint32_t>((seed + 1) * 0x9E3779B97F4A7C15U >> 32);
  at::parallel_for(0, x.numel(), 1 << 15, [&](int64_t begin, int64_t end) {
    const Real* in = source.const_data_ptr<Real>();
    Real* out = result.data_ptr<Real>();
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) out[i] = function(in[i], draw(in[i], key));
  });
  return result;
}

}  // namespace

double bound_for(double noise, double scale, double margin) {
  constexpr double kHarmless = 1e-3;  // Up to this part of the scale, a bound keeps the wide margin.
  return std::min(kMargin * noise, std::max(margin * noise, kHarmless * scale));
}

Format::Format(at::ScalarType dtype) : name("float"), epsilon(FLT_EPSILON), largest(FLT_MAX), tiniest(FLT_MIN) {
  const auto set = [this](auto... fields) { std::tie(name, epsilon, largest, tiniest) = std::tuple(fields...); };
  if (dtype == at::kHalf) set("float16", 0x1p-10, 65504, 0x1p-24);  // Its subnormals are too large to be flushed.
  if (dtype == at::kBFloat16) set("bfloat16", 0x1p-7, FLT_MAX, FLT_MIN);
  if (dtype == at::kDouble || dtype == at::kComplexDouble) set("double", DBL_EPSILON, DBL_MAX, DBL_MIN);
}

std::optional<Format> Format::of(Precision precision) {
  if (precision == Precision::kModel) return std::nullopt;
  if (precision == Precision::kFloat64) return at::kDouble;
  if (precision == Precision::kFloat16) return at::kHalf;
  if (precision == Precision::kBFloat16) return at::kBFloat16;
  Format tf32(at::kFloat);
  tf32.name = "TF32";
  tf32.epsilon = epsilon_of(at::kHalf);
  tf32.is_only_for_products = true;
  return tf32;
}

bool is_real(ElementType type) {
  return type != ElementType::kUndefined && type != ElementType::kString && rushlight::is_real(dtype_of(type));
}

bool is_real(const Value& value) { return value.is_tensor() && rushlight::is_real(value.tensor().scalar_type()); }

Arithmetic Arithmetic::of(const Node& node, const std::vector<Value>& inputs) {
  const bool drops =
      node.is("Dropout") && inputs.size() > 2 && inputs[2].is_tensor() && to_int(inputs[2].tensor()) != 0;
  Arithmetic arithmetic{
      .jumps = is_among(node, kJumping),
      .is_random = drops || draws_numbers(node),
      .multiplies = has_in_name(node, {"Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "MoE", "RNN"}) ||
                    !node.subgraphs().empty(),
      .gives_labels = is_among(node, kLabelling),
      .quantizes = has_in_name(node, {"Quantize", "QLinear", "QGemm"}),
      .quantizes_its_input = node.op_type == "DynamicQuantizeLSTM" || (has_in_name(node, {"MatMulNBits", "QMoE"}) &&
                                                                       node.attr<int64_t>("accuracy_level", 0) > 1),
      .is_approximated = is_among(node, kPointwiseActivations) || node.is("Exp") || node.is("Softmax")};
  if (is_among(node, kExact) || is_among(node, kBasic)) {
    arithmetic.kind = is_among(node, kExact) || divides_exactly(node, inputs) ? Kind::kExact : Kind::kBasic;
    return arithmetic;
  }
  const auto is_whole = [](const Value& input) {
    return !is_real(input) || is_round(input.tensor()).all().item<bool>();
  };
  arithmetic.counts = is_among(node, kSummingProducts) && std::ranges::all_of(inputs, is_whole);
  if (is_among(node, kPointwiseActivations) || is_among(node, kOtherActivations)) arithmetic.kind = Kind::kActivation;
  if (is_among(node, kPointwiseActivations)) return arithmetic;
  // The errors of a sum add up like a random walk. A sampled position has an error that goes with the image's size.
  const double terms = terms_of(node, inputs);
  arithmetic.growth = std::max(is_among(node, kSampling) ? terms / 4 : std::sqrt(terms) / 4, 1.0);
  if (node.is("Conv")) arithmetic.growth *= 2;  // Runtimes may use Winograd's method.
  if (!node.subgraphs().empty()) arithmetic.growth = 4;
  return arithmetic;
}

double Arithmetic::unit(const Format& format) const {
  return std::max(format.epsilon, growth * std::min(format.epsilon, epsilon_of(at::kFloat)));
}

Tensor jitter(const Tensor& x, double amount, uint64_t seed, bool spare_round_numbers) {
  const auto move = [amount]<class Real>(Real value, float drawn) {
    return value + value * static_cast<Real>(amount) * drawn;
  };
  const Tensor moved = (x.scalar_type() == at::kDouble ? map_as<double>(x, seed, move) : map_as<float>(x, seed, move))
                           .to(x.scalar_type());
  if (spare_round_numbers) return at::where(is_round(x) | ~moved.isfinite(), x, moved);
  return std::isfinite(moved.sum().item<double>()) ? moved : at::where(moved.isfinite(), moved, x);
}

Tensor nudge(const Tensor& x, double amount, uint64_t seed) {
  return map_as<double>(x, seed,
                        [amount](double value, float drawn) { return value == 0 ? value : value + amount * drawn; })
      .to(x.scalar_type());
}

Tensor signs_for(const Tensor& x, uint64_t seed) {
  return map_as<double>(x, seed, [](double, float drawn) { return drawn < 0 ? -1.0 : 1.0; });
}

Tensor is_round(const Tensor& x) {
  const Tensor sixteenths = (x.scalar_type() == at::kDouble ? x : x.to(at::kFloat)) * 16;
  return (sixteenths.frac() == 0) & (sixteenths.abs() < (x.element_size() > 2 ? 0x1p20 : 0x1p8));
}

}  // namespace rushlight::parity
