#include "toolkit/parity/referee.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "rushlight/memory.h"
#include "rushlight/plan.h"

namespace rushlight::parity {
namespace {

using Kind = Arithmetic::Kind;

// With this many flips among the samples, they show what near-ties do by themselves.
constexpr int64_t kEnoughFlips = 8;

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

int64_t flips(const Value& sample, const Value& local) {
  if (layout_of(sample) != layout_of(local)) return INT32_MAX;
  if (!sample.is_tensor() || sample.tensor().is_complex()) return distance_between(sample, local).absolute > 0 ? 1 : 0;
  return (convert(sample.tensor(), at::kDouble) - convert(local.tensor(), at::kDouble))
      .nan_to_num()
      .count_nonzero()
      .item<int64_t>();
}

// A flip is rare but large. The samples must show what one does downstream even if they met none.
void show_flips(Track& track, Values ties) {
  const auto flips_in = [&](const Value& sample) { return flips(sample, track.local); };
  if (ties.empty() || flips_in(track.samples[0]) >= kEnoughFlips) return;
  std::ranges::stable_sort(ties, std::greater{}, flips_in);
  for (size_t i = 0; i < kSamples; ++i) track.samples[i] = ties[std::min(i, ties.size() - 1)];
}

// Whether an output moves in steps as the node's real inputs move smoothly.
bool is_stepped(const Node& node, const Arithmetic& arithmetic, const Tracks& inputs, const Value& output) {
  if (output.element_type() == ElementType::kUndefined || node.is("Shape") || node.is("Size")) return false;
  if (!is_real(output) || arithmetic.jumps) return true;
  return (node.is("Cast") || node.is("CastLike")) && is_real(inputs[0].local) &&
         epsilon_of(output.tensor().scalar_type()) > epsilon_of(inputs[0].local.tensor().scalar_type());
}

}  // namespace

Referee::Referee(const Options& options, at::ScalarType narrowest) : options_(options), narrowest_(narrowest) {}

at::ScalarType Referee::held_in(const Value& value) const {
  const ElementType type = leaf_type(value);
  if (type == ElementType::kUndefined || type == ElementType::kString) return at::kFloat;
  const at::ScalarType declared = dtype_of(type);
  return declared == at::kFloat && epsilon_of(narrowest_) > epsilon_of(declared) ? narrowest_ : declared;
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

Values Referee::jittered(const Node& node, const Tracks& inputs, const Arithmetic& arithmetic, size_t sample) {
  const Positions host_inputs = kernel(node, Mode::kDeclared).host_inputs();
  // Loops count and compare with floats, too.
  const bool spares = arithmetic.kind == Kind::kBasic || !node.subgraphs().empty();
  ++seed_;
  Values values;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value& value = inputs[i].sample(sample);
    const bool moves = is_real(value) && arithmetic.kind != Kind::kExact && !host_inputs.has(i);
    values.push_back(moves ? jitter(value.tensor(), arithmetic.unit(held_in(value)), seed_, spares) : value);
  }
  return values;
}

std::vector<Values> Referee::near_ties(const Node& node, const Tracks& inputs, const Arithmetic& arithmetic) {
  const Positions host_inputs = kernel(node, Mode::kDeclared).host_inputs();
  Tensors reaches(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Track& input = inputs[i];
    const bool is_rounded = arithmetic.kind != Kind::kExact ||
                            (is_real(input.local) && held_in(input.local) != input.local.tensor().scalar_type());
    const bool is_shape = host_inputs.has(i) && !node.op_type.starts_with("QLinear");
    if (!is_real(input.local) || is_shape || (input.samples.empty() && !is_rounded)) continue;
    const Tensor x = input.local.tensor().to(at::kDouble);
    const double unit = epsilon_of(held_in(input.local));
    reaches[i] = kMargin * (unit * x.abs() + spread_of(input.local, input.samples, unit));
    if (arithmetic.kind != Kind::kExact) continue;
    Tensor is_certain = is_round(input.local.tensor());
    for (const Value& sample : input.samples) {
      if (sample.shape() == x.sizes()) is_certain &= sample.tensor() == input.local.tensor();
    }
    reaches[i].masked_fill_(is_certain, 0);
  }
  if (std::ranges::none_of(reaches, &Tensor::defined)) return {};

  // Two opposite pushes cover a threshold. Two rivals must be pushed apart, which takes several tries.
  const bool has_rivals = node.op_type.starts_with("Arg") || node.is("TopK") || node.is("Hardmax") ||
                          node.is("MaxPool") || inputs.size() == 2;
  std::vector<Values> runs;
  for (int turn = 0; turn < (has_rivals ? 16 : 4); ++turn) {
    seed_ += turn % 2 == 0 ? 1 : 0;
    Values pushed;
    for (size_t i = 0; i < inputs.size(); ++i) {
      pushed.push_back(inputs[i].local);
      if (!reaches[i].defined()) continue;
      const Tensor& x = inputs[i].local.tensor();
      // Numbers that were computed since the last known ones may be equal only by rounding.
      const Tensor identities = inputs[i].samples.empty() ? x : at::arange(x.numel()).view(x.sizes());
      const Tensor push = (reaches[i] * signs_for(identities, inputs[i].samples.empty() ? seed_ : seed_ ^ (i << 20)))
                              .nan_to_num(0, 0, 0);
      pushed.back() = x.to(at::kDouble).add(push, turn % 2 == 0 ? 1 : -1).to(x.scalar_type());
    }
    runs.push_back(run(node, Mode::kDeclared, std::move(pushed)));
  }
  return runs;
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
    inherited.is_unknown |= input.is_unknown;
    inherited.is_fragile |= input.is_fragile;
    inherited.is_explained |= input.is_explained;
    inherited.follows_a_fault |= input.follows_a_fault;
    if (input.spoiled_by) inherited.spoiled_by = std::min(*input.spoiled_by, inherited.spoiled_by.value_or(SIZE_MAX));
  }
  const Arithmetic arithmetic = Arithmetic::of(node, locals);
  const Values references = run(node, Mode::kFloat64, std::move(locals));
  exacts = is_pristine ? references : run(node, Mode::kFloat64, exacts);
  const bool is_noisy = has_samples || arithmetic.kind != Kind::kExact;
  std::vector<Values> samples;
  for (size_t i = 0; i < (is_noisy ? kSamples : 1); ++i)
    samples.push_back(run(node, Mode::kDeclared, jittered(node, inputs, arithmetic, i)));

  std::optional<std::vector<Values>> ties;
  std::vector<Outcome> outcomes;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    auto& [track, expectation] = outcomes.emplace_back(inherited, Expectation{.arithmetic = arithmetic});
    if (!exacts.empty()) track.exact = exacts[i];
    expectation.samples = column(samples, i);
    const bool has_failed = references.empty() || expectation.samples.empty();
    const bool is_unspecified = node.is("Dropout") && node.opset < 12 && i == 1;  // A mask outside training.
    track.is_unknown |= has_failed || arithmetic.is_random || is_unspecified;
    track.is_explained |= track.is_unknown;
    if (has_failed || !node.has_output(i)) continue;
    expectation.reference = references[i];
    track.local = converted_like(references[i], expectation.samples[0]);
    expectation.held_in = held_in(track.local);
    expectation.follows_a_tie = follows_a_tie && arithmetic.kind != Kind::kExact;
    if (is_noisy) track.samples = expectation.samples;
    track.samples.resize(is_noisy ? kSamples : 0, track.local);
    if (is_stepped(node, arithmetic, inputs, track.local)) {
      if (!ties) ties = near_ties(node, inputs, arithmetic);
      expectation.ties = column(*ties, i);
      if (!expectation.ties.empty()) track.samples.resize(kSamples, track.local);
      show_flips(track, expectation.ties);
    }
    const std::string layout = layout_of(track.local);
    track.is_fragile |=
        std::ranges::any_of(track.samples, [&](const Value& sample) { return layout_of(sample) != layout; });
    const auto is_unchanged = [&](const Value& sample) { return flips(sample, track.local) == 0; };
    if (!is_real(track.local) && std::ranges::all_of(track.samples, is_unchanged)) track.samples.clear();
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
  Expectation expectation{track.local, track.samples, {}, {.kind = Kind::kExact}, held_in(track.local)};
  return {std::move(track), std::move(expectation)};
}

}  // namespace rushlight::parity
