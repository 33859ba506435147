#include "toolkit/parity/ties.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

namespace rushlight::parity {
namespace {

using Kind = Arithmetic::Kind;

// Each pair of runs pushes the inputs in random directions, and then in the opposite ones. Two elements that are tied
// independently flip in the same runs once in 2^8 times.
constexpr uint64_t kPairsOfRuns = 8;
// A suspect's hidden choices are found by trying each. More than this many are treated as noise.
constexpr size_t kMostChoices = 16;
// With this many flips in a sample, it shows what near-ties do by itself.
constexpr int64_t kEnoughFlips = 8;
// Where the inputs are known more closely than this, the few ties are told apart one by one, and not by statistics.
constexpr double kWidestTrueTie = 1e-4;
// The largest error in three samples is rarely less than a third of that in an honest run.
constexpr double kReachMargin = 3;

Tensor is_flipped(const Tensor& numbers, const Tensor& usual) {
  return (numbers != usual) & ~(numbers.isnan() & usual.isnan());
}

int64_t flips(const Value& sample, const Value& local) {
  if (layout_of(sample) != layout_of(local)) return INT32_MAX;
  return is_flipped(numbers_of(sample), numbers_of(local)).count_nonzero().item<int64_t>();
}

bool is_plain_tensor(const Value& value) { return value.is_tensor() && !value.tensor().is_complex(); }

bool have_layout_of(const Value& local, const Values& values) {
  return std::ranges::all_of(values, [&](const Value& value) { return layout_of(value) == layout_of(local); });
}

// Elements that flip in the same runs belong to one tie. Nothing if there are more than `most` alternatives.
std::optional<std::vector<Alternative>> find_alternatives(const Value& local, const Values& runs, size_t most) {
  const Tensor usual = numbers_of(local);
  const Tensors results = numbers_of_alike(runs, local);
  Tensor in_runs = at::zeros(usual.sizes(), at::kLong);  // A bit for each run.
  for (const Tensor& result : results) in_runs = in_runs * 2 + is_flipped(result, usual);
  std::map<int64_t, Ints> ties;
  for (const int64_t place : to_ints(in_runs.nonzero())) {
    ties[in_runs.const_data_ptr<int64_t>()[place]].push_back(place);
    if (ties.size() > most) return std::nullopt;
  }
  std::set<Alternative> found;
  for (const Ints& places : std::views::values(ties)) {
    const Tensor index = int_tensor(places);
    for (const Tensor& result : results) {
      if (flips(result.take(index), usual.take(index)) > 0) found.insert({places, to_doubles(result.take(index))});
    }
  }
  return found.size() <= most ? std::optional(std::vector(found.begin(), found.end())) : std::nullopt;
}

// Every element that any run flips, as the last such run has it.
Value with_all_flips(const Value& local, const Values& runs) {
  const Tensor usual = numbers_of(local);
  Tensor all = usual;
  for (const Tensor& result : numbers_of_alike(runs, local)) all = at::where(is_flipped(result, usual), result, all);
  return convert(all.view(local.shape()), local.tensor().scalar_type());
}

// The flips that a sample needs to show what near-ties do. A small tensor has no room for many.
int64_t missing_flips(const Value& sample, const Value& local) {
  return std::clamp<int64_t>(numbers_of(local).numel() / 4, 1, kEnoughFlips) - flips(sample, local);
}

// Moves a few of the elements that the runs flip by one step. To take all would turn the effect of one flip above into
// a change of every element here, and that would grow with each layer.
Value with_some_flips(const Value& sample, const Value& local, const Values& runs, int64_t count) {
  const Tensor steps = (numbers_of(with_all_flips(local, runs)) - numbers_of(local)).sign();
  const Tensor places = steps.nonzero().view({-1});
  const Tensor taken = places.slice(0, 0, std::nullopt, (places.numel() + count - 1) / count);
  const Tensor numbers = numbers_of(sample).index_copy(0, taken, (numbers_of(local) + steps).take(taken));
  return convert(numbers.view(local.shape()), local.tensor().scalar_type());
}

// A flip is rare but large. Two of the samples must show what one does downstream, even if they met none.
void show_flips(Track& track, Values runs, bool is_discrete) {
  track.samples.resize(kSamples, track.local);
  for (Value& sample : track.samples | std::views::take(2)) {
    const int64_t missing = missing_flips(sample, track.local);
    if (is_discrete && track.holds_labels) {
      sample = with_all_flips(track.local, runs);
    } else if (is_discrete && missing > 0) {
      sample = with_some_flips(sample, track.local, runs, missing);
    } else if (missing > 0) {
      sample = std::ranges::max(runs, {}, [&](const Value& run) { return flips(run, track.local); });
    }
    std::ranges::reverse(runs);
  }
}

bool picks_along_an_axis(const Node& node) { return node.is("ArgMax") || node.is("ArgMin") || node.is("TopK"); }

// Whether the elements of one input are compared with each other.
bool ranks(const Node& node) {
  return picks_along_an_axis(node) || node.is("Hardmax") || node.is("MaxPool") || node.is("NonMaxSuppression") ||
         node.is("Unique");
}

// An index is as good as the right one if the two elements are within each other's reach. No element may be named
// twice.
std::function<Tensor(const Tensor&)> tie_test(const Tensor& scores, const Tensor& reach, const Tensor& right,
                                              int64_t axis) {
  return [=](const Tensor& given) {
    const auto along_axis = [&](const Tensor& indices) {
      return indices.dim() < scores.dim() ? indices.unsqueeze(axis) : indices;
    };
    const Tensor wanted = along_axis(right);
    const Tensor named = along_axis(given.to(at::kLong));
    const Tensor index = named.clamp(0, scores.size(axis) - 1);
    const Tensor gap = (scores.gather(axis, index) - scores.gather(axis, wanted)).abs();
    const Tensor room = reach.gather(axis, index) + reach.gather(axis, wanted);
    const Tensor uses = at::zeros(scores.sizes(), at::kLong).scatter_add_(axis, index, at::ones_like(index));
    return (index == named) & (room > 0) & (gap <= room) & (uses.gather(axis, index) == 1);
  };
}

}  // namespace

NearTies::NearTies(const Node& node, const Arithmetic& arithmetic, const Tracks& inputs,
                   const std::vector<std::optional<Format>>& formats, uint64_t seed, const Run& run)
    : node_(node), arithmetic_(arithmetic), inputs_(inputs), reaches_(inputs.size()) {
  find_reaches(formats);
  if (std::ranges::none_of(reaches_, &Tensor::defined)) return;
  // Two opposite pushes find every element that is near a threshold. Two rivals must be pushed apart, which takes luck.
  const bool has_rivals = arithmetic.gives_labels || ranks(node) || (inputs.size() == 2 && !arithmetic.quantizes);
  for (uint64_t pair = 0; pair < kPairsOfRuns; ++pair) {
    for (const double direction : {1, -1}) {
      if (Values outputs = run(pushed(seed * kPairsOfRuns + pair, direction)); !outputs.empty())
        runs_.push_back(std::move(outputs));
    }
    const auto is_decided = [&] { return runs_.size() == 2 && flips(runs_[0][0], runs_[1][0]) == 0; };
    if (!has_rivals && (arithmetic.quantizes || is_decided())) break;
  }
}

void NearTies::find_reaches(const std::vector<std::optional<Format>>& formats) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Track& input = inputs_[i];
    if (!formats[i]) continue;
    const Tensor x = numbers_of(input.local);
    const double unit = formats[i]->epsilon;
    const double spread = spread_among(span_of(x), numbers_of_alike(input.samples, input.local), unit);
    const double own_rounding = bound_for(unit, 1, kReachMargin);
    Tensor reach = own_rounding * x.abs() + bound_for(spread, size_of(span_of(x), *formats[i]), kReachMargin);
    reach = reach.masked_fill(~(x.abs() < kMaskedFrom), 0).view(input.local.shape());
    if (arithmetic_.kind == Kind::kExact) {
      Tensor is_certain = is_round(input.local.tensor());
      for (const Value& sample : input.samples) {
        if (sample.shape() == reach.sizes()) is_certain &= sample.tensor() == input.local.tensor();
      }
      reach.masked_fill_(is_certain, 0);
    }
    reaches_[i] = reach;
    const auto norm = x.masked_select(x.abs() < kMaskedFrom).norm().item<double>();
    if (const auto moved = reach.norm().item<double>(); moved > 0) width_ = std::max(width_, moved / norm);
  }
}

Values NearTies::pushed(uint64_t seed, double direction) const {
  Values values;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    values.push_back(inputs_[i].local);
    if (!reaches_[i].defined()) continue;
    const Tensor& x = inputs_[i].local.tensor();
    // Equal numbers meet a threshold alike. But rivals that were computed may be equal only by rounding.
    const bool is_computed = arithmetic_.kind == Kind::kExact || !inputs_[i].samples.empty();
    const Tensor identities = is_computed && ranks(node_) ? at::arange(x.numel()).view(x.sizes()) : x;
    const Tensor signs = signs_for(identities, is_computed ? seed ^ (i << 20) : seed);
    values.back() = x.to(at::kDouble).add(reaches_[i] * signs, direction).to(x.scalar_type());
    // A quantizer gets one pair of runs, in which the pushes of a number and of its scale must not cancel.
    if (arithmetic_.quantizes) direction /= 4;
  }
  return values;
}

void NearTies::apply(size_t output, Outcome& outcome) const {
  Track& track = outcome.track;
  Expectation& expectation = outcome.expectation;
  for (const Values& run : runs_) expectation.ties.push_back(run[output]);
  const auto is_flip = [&](const Value& result) { return flips(result, track.local) > 0; };
  if (std::ranges::none_of(expectation.ties, is_flip)) return;

  if (picks_along_an_axis(node_) && reaches_[0].defined()) {
    expectation.is_tied = tie_test(inputs_[0].local.tensor().to(at::kDouble), reaches_[0], track.local.tensor(),
                                   node_.attr<int64_t>("axis", -1));
  }
  // Other real results move with their inputs even where nothing flips.
  const bool is_discrete = is_plain_tensor(track.local) && have_layout_of(track.local, expectation.ties) &&
                           (!is_real(track.local) ||
                            (arithmetic_.kind == Kind::kExact && arithmetic_.jumps && !node_.is("ThresholdedRelu")));
  const auto is_settled = [](const Track& input) { return is_real(input.local) || input.samples.empty(); };
  const bool may_choose = is_discrete && !arithmetic_.quantizes && std::ranges::all_of(inputs_, is_settled);
  if (auto few = may_choose ? find_alternatives(track.local, expectation.ties, kMostChoices - track.open_choices)
                            : std::nullopt) {
    outcome.alternatives = *std::move(few);
    track.open_choices += outcome.alternatives.size();
    track.samples.clear();
    expectation.leeway = Leeway::kChoice;
  } else {
    // A zero point flips only together with the elements that it belongs to.
    if (output == 0 || !arithmetic_.quantizes) show_flips(track, expectation.ties, is_discrete);
    expectation.samples = track.samples;
    if (is_discrete && width_ < kWidestTrueTie && std::ranges::all_of(inputs_, is_settled))
      expectation.leeway = Leeway::kChoice;
  }
  if (expectation.leeway == Leeway::kChoice) track.blur = std::max(track.blur, width_);
}

Value with_alternative(const Value& value, const Alternative& alternative) {
  const Tensor numbers =
      numbers_of(value).index_copy(0, int_tensor(alternative.places), at::tensor(alternative.numbers, at::kDouble));
  return convert(numbers.view(value.shape()), value.tensor().scalar_type());
}

}  // namespace rushlight::parity
