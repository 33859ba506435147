#include "tests/fast/rounding_twins.h"

#include <algorithm>
#include <set>

namespace rushlight::test {
namespace {

constexpr size_t kPairs = 3;
// Their product is the 1e-4 of its terms that an output may be off by.
constexpr double kDisturbance = 1e-5;
constexpr double kAllowance = 10;
constexpr double kUnderflow = 1e-30;

bool is_among(const Node& node, const std::set<std::string>& names) { return names.contains(node.op_type); }
bool is_mean(const Node& node) { return is_among(node, {"AveragePool", "GlobalAveragePool", "ReduceMean"}); }
bool is_sum(const Node& node) {
  return is_among(node, {"Add", "Sub", "Mul", "Conv", "ConvTranspose", "MatMul", "ReduceSum"});
}
bool never_rounds(const Node& node) {
  return is_among(node, {"Abs", "Cast", "Clip", "Concat", "Equal", "Flatten", "Floor", "Greater", "Identity", "Max",
                         "MaxPool", "Min", "Neg", "ReduceMax", "Relu", "Slice", "Transpose"});
}

// For each element of the result, the sum of the magnitudes that went into it.
Tensor terms_of(const Node& node, const Session& session, const Values& operands, const Tensor& result) {
  Values sizes;
  for (const Value& operand : operands)
    sizes.push_back(operand.tensor().is_floating_point() ? operand.tensor().abs() : operand);
  const Tensor x = sizes[0].tensor();
  if (x.numel() == 0 && !is_sum(node)) return result.abs();
  if (node.is("Sub")) return x + sizes[1].tensor();
  if (node.is("BatchNormalization")) sizes[3] = -sizes[3].tensor();
  if (is_sum(node) || is_mean(node) || node.is("BatchNormalization")) return run(session, sizes)[0].tensor();
  if (node.is("Resize")) return x.max().expand_as(result);
  if (node.is("Softmax") || node.is("PRelu")) return result.abs();
  if (node.is("LayerNormalization")) {
    const Tensor variance = operands[0].tensor().var(-1, /*unbiased=*/false, /*keepdim=*/true);
    return (x + x.mean(-1, true)) * (variance + node.attr("epsilon", 1e-5F)).rsqrt();
  }
  return result.abs() + x.clamp_max(100);
}

// Where float arithmetic has nothing to round, given operands that are certain.
Tensor exact_places(const Node& node, const Values& operands, const Tensor& result, const Tensor& terms) {
  const auto is_whole = [](const Value& operand) {
    return (operand.tensor().to(at::kDouble).frac() == 0).all().item<bool>();
  };
  const Tensor& x = operands[0].tensor();
  const bool is_flat = x.numel() > 0 && (x == x.flatten()[0]).all().item<bool>();
  if (is_sum(node) && std::ranges::all_of(operands, is_whole)) return terms < 0x1p24;
  if (is_mean(node) && is_flat) return result == x.flatten()[0];
  if (is_mean(node) && is_whole(x)) return result.frac() == 0;
  return at::full(result.sizes(), node.is("LayerNormalization") && is_flat, at::kBool);
}

}  // namespace

Twins::Twins(const Tensor& value) : all_(1 + 2 * kPairs, widen_to_float64(value).tensor()) {}

Twins::Twins(const Model& single, const std::vector<Twins>& operands) {
  const Session session(single, {.plan = PlanKind::kPlain, .precision = Precision::kFloat64});
  const auto operands_of = [&](size_t twin) {
    Values values;
    for (const Twins& operand : operands) values.emplace_back(operand.all_[twin]);
    return values;
  };
  const bool is_from_certain = std::ranges::all_of(operands, &Twins::is_certain);
  for (size_t twin = 0; twin <= 2 * kPairs; ++twin)
    all_.push_back(twin > 0 && is_from_certain ? all_[0] : run(session, operands_of(twin))[0].tensor());
  const Node& node = single.graph.nodes[0];
  if (never_rounds(node)) return;
  Tensor terms = terms_of(node, session, operands_of(0), exact());
  if (is_from_certain) terms = terms.masked_fill(exact_places(node, operands_of(0), exact(), terms), 0);
  for (size_t pair = 0; pair < kPairs; ++pair) {
    // The sizes vary, or two disturbances of opposite sign could cancel.
    const Tensor factors = (at::rand(terms.sizes()) - 0.5).sign() * (at::rand(terms.sizes()) + 1) / 2;
    const Tensor disturbance = factors * terms * kDisturbance;
    all_[1 + 2 * pair] = all_[1 + 2 * pair] + disturbance;
    all_[2 + 2 * pair] = all_[2 + 2 * pair] - disturbance;
  }
}

Tensor Twins::spread() const { return (at::stack(all_).to(at::kDouble) - exact().to(at::kDouble)).abs().amax(0); }

bool Twins::is_certain() const {
  return std::ranges::all_of(all_, [&](const Tensor& twin) { return twin.equal(exact()); });
}

std::string Twins::judge(const Tensor& actual) const {
  if (actual.sizes() != exact().sizes()) return "the shape is " + describe(actual.sizes());
  const Tensor got = actual.cpu().to(at::kDouble).flatten();
  const Tensor wanted = exact().to(at::kDouble).flatten();
  const Tensor bounds = spread().flatten() * kAllowance + kUnderflow;
  const Ints wrong = to_ints((~((got - wanted).abs() <= bounds)).nonzero());
  if (wrong.empty()) return "";
  return text("{} elements are wrong. Number {} is {}, not {} within {}", wrong.size(), wrong[0],
              to_double(got[wrong[0]]), to_double(wanted[wrong[0]]), to_double(bounds[wrong[0]]));
}

}  // namespace rushlight::test
