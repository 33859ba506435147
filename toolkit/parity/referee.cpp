#include "toolkit/parity/referee.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "rushlight/memory.h"
#include "rushlight/plan.h"
#include "toolkit/parity/ties.h"

namespace rushlight::parity {
namespace {

using Kind = Arithmetic::Kind;

// Rounding moves a number by up to half a step, and a step is on average 0.74 of epsilon times the number. A jitter
// within the number's own type needs the whole of epsilon, or it would be rounded away.
constexpr double kRoundingAsJitter = 0.37;

bool is_same_tensor(const Value& a, const Value& b) {
  return a.is_tensor() && b.is_tensor() && a.tensor().is_same(b.tensor());
}

Value widened(const Value& value) {
  if (!is_real(value) || value.element_type() == ElementType::kDouble) return widen_to_float64(value);
  return allocate(value.shape(), at::kDouble).copy_(value.tensor());
}

Values column(const std::vector<Values>& runs, size_t output) {
  Values values;
  for (const Values& run : runs) {
    if (!run.empty()) values.push_back(run[output]);
  }
  return values;
}

bool is_cast(const Node& node) { return node.is("Cast") || node.is("CastLike"); }

// Whether an output moves in steps as the node's real inputs move smoothly.
bool is_stepped(const Node& node, const Arithmetic& arithmetic, const Tracks& inputs, const Value& output) {
  if (output.element_type() == ElementType::kUndefined || node.is("Shape") || node.is("Size")) return false;
  if (!is_real(output) || arithmetic.jumps) return true;
  return is_cast(node) && is_real(inputs[0].local) &&
         epsilon_of(output.tensor().scalar_type()) > epsilon_of(inputs[0].local.tensor().scalar_type());
}

// A runtime may dequantize as x * scale - zero_point * scale, whose terms are larger than the result.
double hidden_terms(const Node& node, const Tracks& inputs) {
  if (node.op_type != "DequantizeLinear" || !node.has_input(2)) return 0;
  return size_of(span_of(numbers_of(inputs[1].local)), at::kFloat) *
         size_of(span_of(numbers_of(inputs[2].local)), at::kFloat);
}

// A Cast rounds in the run in float64 too. But what it cannot hold is kept there, so that the overflow is seen as one.
Value without_overflow(const Value& result, const Value& input) {
  if (!is_real(result) || !is_real(input) || !first_lost_number(result, input)) return result;
  return at::where(result.tensor().isinf(), input.tensor().to(at::kDouble), result.tensor());
}

// Drops the samples of integers and strings that no near-tie has changed.
void tidy_samples(Track& track) {
  const std::string layout = layout_of(track.local);
  track.is_fragile |=
      std::ranges::any_of(track.samples, [&](const Value& sample) { return layout_of(sample) != layout; });
  const auto is_unchanged = [&](const Value& sample) { return distance_between(sample, track.local).absolute == 0; };
  if (!is_real(track.local) && std::ranges::all_of(track.samples, is_unchanged)) track.samples.clear();
}

}  // namespace

Referee::Referee(const Options& options, const Format& narrowest, bool is_strict)
    : options_(options), narrowest_(narrowest), is_strict_(is_strict) {}

// Doubles are chosen for their accuracy, and get only a margin of roundings.
double Referee::approximation_in(const Format& format) const {
  return 2 * std::min(kApproximation, (is_strict_ ? 1 : kMargin) * format.epsilon);
}

Format Referee::held_in(const Value& value, const Arithmetic& arithmetic) const {
  const ElementType type = leaf_type(value);
  if (type == ElementType::kUndefined || type == ElementType::kString) return at::kFloat;
  const Format declared(dtype_of(type));
  const bool may_narrow = (type == ElementType::kFloat || type == ElementType::kFloat16) &&
                          (arithmetic.multiplies || !narrowest_.is_only_for_products);
  return may_narrow && narrowest_.epsilon > declared.epsilon ? narrowest_ : declared;
}

const Kernel& Referee::kernel(const Node& node, Mode mode) {
  auto& kernels = kernels_[static_cast<size_t>(mode)];
  const auto found = kernels.find(&node);
  if (found != kernels.end()) return found->second;
  const Target target{.registry = options_.registry,
                      .precision = mode == Mode::kFloat64 ? Precision::kFloat64 : Precision::kModel};
  return kernels.emplace(&node, build_kernel(node, target)).first->second;
}

Values Referee::run(const Node& node, Mode mode, Values inputs) {
  Context context;
  context.precision = mode == Mode::kFloat64 ? Precision::kFloat64 : Precision::kModel;
  context.stop = options_.stop;
  context.check_cancelled();
  try {
    return run_kernel(kernel(node, mode), std::move(inputs), node.outputs.size(), context);
  } catch (const std::exception&) {
    context.check_cancelled();
    return {};  // The model has run before, so it is the suspect's values that the node refuses.
  }
}

Values Referee::draw_sample(const Node& node, const Tracks& inputs, const Arithmetic& arithmetic, size_t sample) {
  const Positions host_inputs = kernel(node, Mode::kDeclared).host_inputs();
  // Loops count and compare with floats, too.
  const bool spares = arithmetic.kind == Kind::kBasic || !node.subgraphs().empty();
  ++seed_;
  Values values;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value& value = values.emplace_back(inputs[i].sample(sample));
    if (!is_real(value) || arithmetic.kind == Kind::kExact || host_inputs.has(i)) continue;
    const Tensor& x = value.tensor();
    const Format format = held_in(value, arithmetic);
    double amount = arithmetic.unit(format);
    if (format.epsilon > epsilon_of(x.scalar_type())) {
      // A runtime that is as good as a short type can be leaves biases and the statistics of channels in float.
      const bool is_parameter = i > 0 && x.dim() == 1 && x.numel() > 1 && inputs[i].samples.empty();
      amount = is_parameter ? arithmetic.unit(x.scalar_type()) : kRoundingAsJitter * amount;
    }
    values[i] = jitter(x, amount, seed_, spares || (arithmetic.counts && format.epsilon <= epsilon_of(at::kFloat)));
    if (i == 0 && arithmetic.quantizes_its_input)
      values[i] = nudge(values[i].tensor(), size_of(span_of(numbers_of(x)), format) / UINT8_MAX, seed_ + 1);
  }
  Values outputs = run(node, Mode::kDeclared, std::move(values));
  if (arithmetic.is_approximated && !outputs.empty() && is_real(outputs[0])) {
    // The margin makes the whole allowance of this.
    const Tensor& y = outputs[0].tensor();
    const double amount = 2 * approximation_in(y.scalar_type()) / kMargin;
    outputs[0] = arithmetic.kind == Kind::kActivation ? nudge(y, amount, seed_) : jitter(y, amount, seed_, true);
  }
  return outputs;
}

std::vector<std::optional<Format>> Referee::movable_inputs(const Node& node, const Tracks& inputs,
                                                           const Arithmetic& arithmetic) {
  const Positions host_inputs = kernel(node, Mode::kDeclared).host_inputs();
  std::vector<std::optional<Format>> formats(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Track& input = inputs[i];
    const bool is_shape = host_inputs.has(i) && !node.op_type.starts_with("QLinear");
    if (!is_real(input.local) || is_shape) continue;
    const Format format = held_in(input.local, arithmetic);
    const bool is_narrowed = format.epsilon > epsilon_of(input.local.tensor().scalar_type());
    if (!input.samples.empty() || arithmetic.kind != Kind::kExact || is_narrowed) formats[i] = format;
  }
  return formats;
}

std::vector<Outcome> Referee::evaluate(const Node& node, const Tracks& inputs) {
  Values locals;
  Values exacts;
  Track inherited;
  bool is_pristine = true;
  bool has_samples = false;
  bool follows_a_tie = false;
  for (const Track& input : inputs) {
    const bool is_same = is_same_tensor(input.exact, input.local) || (input.exact.is_none() && input.local.is_none());
    locals.push_back(widened(input.local));
    exacts.push_back(is_same ? locals.back() : widened(input.exact));
    is_pristine &= is_same;
    has_samples |= !input.samples.empty();
    follows_a_tie |= !input.samples.empty() && !is_real(input.local);
    inherited.inherit(input);
  }
  const Arithmetic arithmetic = Arithmetic::of(node, locals);
  const Values references = run(node, Mode::kFloat64, std::move(locals));
  exacts = is_pristine ? references : run(node, Mode::kFloat64, exacts);
  const bool is_noisy = has_samples || arithmetic.kind != Kind::kExact;
  std::vector<Values> samples;
  for (size_t i = 0; i < (is_noisy ? kSamples : 1); ++i) samples.push_back(draw_sample(node, inputs, arithmetic, i));
  const bool gives_labels =
      arithmetic.gives_labels || (arithmetic.kind == Kind::kExact && std::ranges::any_of(inputs, &Track::holds_labels));

  std::optional<NearTies> ties;
  std::vector<Outcome> outcomes;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    Outcome& outcome =
        outcomes.emplace_back(inherited, Expectation{.samples = column(samples, i), .arithmetic = arithmetic});
    Track& track = outcome.track;
    Expectation& expectation = outcome.expectation;
    if (!exacts.empty()) track.exact = is_cast(node) ? without_overflow(exacts[i], inputs[0].exact) : exacts[i];
    const bool has_failed = references.empty() || expectation.samples.empty();
    const bool is_unspecified = node.is("Dropout") && node.opset < 12 && i == 1;  // A mask outside training.
    track.is_unknown |= has_failed || arithmetic.is_random || is_unspecified;
    if (has_failed || !node.has_output(i)) continue;
    track.local = converted_like(references[i], expectation.samples[0]);
    track.holds_labels = gives_labels && !is_real(leaf_type(track.local));
    if (is_noisy) track.samples = expectation.samples;
    track.samples.resize(is_noisy ? kSamples : 0, track.local);
    expectation.reference = references[i];
    expectation.held_in = held_in(track.local, arithmetic);
    expectation.leeway = track.holds_labels ? Leeway::kChoice : Leeway::kRange;
    expectation.follows_a_tie = follows_a_tie;
    expectation.approximation = approximation_in(expectation.held_in);
    expectation.may_be_fused = arithmetic.kind != Kind::kExact && std::ranges::any_of(inputs, &Track::is_given);
    expectation.hidden_terms = hidden_terms(node, inputs);
    outcome.is_stepped = is_stepped(node, arithmetic, inputs, track.local);
    if (outcome.is_stepped) {
      const auto run_declared = [&](Values pushed) { return run(node, Mode::kDeclared, std::move(pushed)); };
      if (!ties)
        ties.emplace(node, arithmetic, inputs, movable_inputs(node, inputs, arithmetic), ++seed_, run_declared);
      ties->apply(i, outcome);
    }
    tidy_samples(track);
    track.holds_labels &= !track.samples.empty();
  }
  return outcomes;
}

Values Referee::evaluate_rounded(const Node& node, const Tracks& inputs, at::ScalarType dtype) {
  Values rounded;
  for (const Track& input : inputs)
    rounded.push_back(is_real(input.local) ? input.local.tensor().to(dtype).to(at::kDouble) : input.local);
  return run(node, Mode::kFloat64, std::move(rounded));
}

Outcome Referee::outcome_of(Track track) const {
  const Arithmetic copying{.kind = Kind::kExact, .multiplies = !track.samples.empty()};
  Expectation expectation{track.local, track.samples, {}, copying, held_in(track.local, copying)};
  return {std::move(track), std::move(expectation)};
}

}  // namespace rushlight::parity
