// Seeded random graphs give, in each element, what rounding allows.
#include <omp.h>

#include <random>

#include "tests/fast/rounding_twins.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// Grows a graph node by node. Each is tried in float64, and kept if it is valid, its values stay moderate, and no
// threshold in it is so close that rounding could tip it.
class RandomGraph {
 public:
  explicit RandomGraph(uint32_t seed)
      : random_(seed), data_(static_cast<Data>(seed % 7 < 5 ? seed % 7 : 0)), has_whole_weights_(below(3) == 0) {
    at::manual_seed(seed);
    const Ints shape = pick<Ints>({{5},
                                   {2, 17},
                                   {2, 3, 20},
                                   {1, 18, 13, 12},
                                   {2, 32, 16, 15},
                                   {2, 3, 6, 5},
                                   {1, 5, 7, 53},
                                   {3, 70, 66},
                                   {2, 0, 4},
                                   {}});
    for (const char* name : {"a", "b"}) {
      inputs.emplace_back(draw(shape));
      twins.emplace(name, Twins(inputs.back().tensor()));
      values_.push_back({name, inputs.back()});
      model.graph.inputs.push_back({name, Type::of(inputs.back())});
    }
    model.opsets[""] = 21;
    for (int attempt = 0; attempt < 24; ++attempt) grow();
    for (size_t i = 0; i < values_.size(); ++i) {
      if (i + 1 == values_.size() || below(6) == 0) model.graph.outputs.push_back({values_[i].name});
    }
  }

  Model model;
  Values inputs;
  std::map<std::string, Twins> twins;

 private:
  enum class Data : uint8_t { kNormal, kMask, kFlat, kWhole, kOutlier };

  Tensor draw(const Ints& shape) {
    const Tensor normal = at::randn(shape);
    // An image's holes and outliers go through all its channels.
    Ints plane = shape;
    if (plane.size() == 4) plane[1] = 1;
    switch (data_) {
      case Data::kMask: return (at::rand(plane) < 0.15).expand(shape).to(at::kFloat).contiguous();
      case Data::kFlat: return at::full(shape, 100 * at::randn({}).item<float>());
      case Data::kWhole: return (normal * 3).round();
      case Data::kOutlier: return normal.masked_fill(at::rand(plane) < 0.01, -1e9);
      default: return normal;
    }
  }
  Tensor weights(const Ints& shape) const {
    return has_whole_weights_ ? at::randn(shape).round() : at::randn(shape) / 4;
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % static_cast<uint32_t>(limit)); }
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[static_cast<size_t>(below(std::ssize(choices)))];
  }
  Constant constant(const Value& value) { return {text("c{}", constants_++), value}; }

  Constant broadcasting_to(Ints shape) {
    shape.erase(shape.begin(), shape.begin() + below(std::ssize(shape) + 1));
    for (int64_t& size : shape) size = below(2) == 0 ? 1 : size;
    return constant(weights(shape) * 4);
  }

  std::string window(int64_t axes, int64_t side) {
    const auto list = [&](int64_t count, int64_t lowest, int64_t choices) {
      return join(std::views::iota(int64_t{0}, count), ", ",
                  [&](int64_t) { return text("{}", lowest + below(choices)); });
    };
    const int64_t variety = 1 + below(2);
    return text("pads = [{}], strides = [{}], dilations = [{}]", list(2 * axes, 0, std::min<int64_t>(side, 2)),
                list(axes, 1, variety), list(axes, 1, variety));
  }

  std::pair<std::string, std::vector<Constant>> propose() {
    if (values_.back().value.element_type() != ElementType::kFloat) return {"Cast <to = 1>", {values_.back()}};
    const Constant x = below(3) == 0 ? pick(values_) : values_.back();
    const Ints shape = x.value.shape().vec();
    const int64_t rank = std::ssize(shape);
    const int64_t last = rank > 0 ? shape.back() : 1;
    const int64_t channels = rank > 1 ? shape[1] : 1;
    const int64_t axes = std::max<int64_t>(rank - 2, 1);
    const int64_t side = 1 + below(3);
    const std::string axis = text("<axis = {}>", below(2) == 0 ? -1 : below(rank + 1));
    const auto filters = [&](Ints sizes) {
      sizes.resize(static_cast<size_t>(axes + 2), side);
      return constant(weights(sizes));
    };
    // A square of weights for a flattened image would take seconds to draw.
    switch (std::max(last, channels) > 500 ? below(5) : below(23)) {
      case 0:
      case 1:
        return {pick<std::string>({"Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Gelu", "LeakyRelu", "HardSwish",
                                   "Elu", "Sin", "Identity"}),
                {x}};
      case 2: return {pick<std::string>({"Add", "Sub", "Mul", "Max", "Min"}), {pick(values_), x}};
      case 3: return {pick<std::string>({"Add", "Mul", "Sub", "PRelu"}), {x, broadcasting_to(shape)}};
      case 4: return {"Clip", {x, constant(floats("-0.5")), constant(floats("1"))}};
      case 5:
        return {"MatMul",
                {x, below(4) == 0 ? pick(values_) : constant(weights({last, below(2) == 0 ? last : 1 + below(40)}))}};
      case 6:
        return {"Conv <" + window(axes, side) + ">",
                {x, filters({below(2) == 0 ? channels : 1 + below(24), channels})}};
      case 7:
        return {text("Conv <group = {}, {}>", channels, window(axes, side)),
                {x, filters({channels, 1}), constant(at::randn({channels}))}};
      case 8: return {"ConvTranspose <" + window(axes, side) + ">", {x, filters({channels, 1 + below(9)})}};
      case 9:
        return {pick<std::string>({text("MaxPool <kernel_shape = [2, 3], ceil_mode = {}, {}>", below(2), window(2, 2)),
                                   "GlobalAveragePool"}),
                {x}};
      case 10: return {pick<std::string>({"Softmax " + axis, "Transpose", "Flatten " + axis}), {x}};
      case 11:
        return {pick<std::string>({"ReduceSum", "ReduceMean", "ReduceMax <keepdims = 0>"}),
                {x, constant(int_tensor({below(rank + 1) - 1}))}};
      case 12: return {"Concat " + axis, {x, pick(values_)}};
      case 13:
        return {"Slice",
                {x, constant(ints("[-1]")), constant(ints("[0]")), constant(int_tensor({below(rank + 1)})),
                 constant(ints("[-2]"))}};
      case 14:
        return {text("AveragePool <kernel_shape = [2, 3], count_include_pad = {}, {}>", below(2), window(2, 2)), {x}};
      case 15: return {text("ReduceMean <keepdims = {}>", below(2)), {x, constant(ints("[-2, -1]"))}};
      case 16:
        return {text(R"(Resize <mode = "{}">)", pick<std::string>({"nearest", "linear", "cubic"})),
                {x, constant(at::empty({0})), constant(at::rand({rank}) + 0.6)}};
      case 17:
        return {pick<std::string>({"Greater", "Equal"}), {x, constant(floats(pick<std::string>({"0", "1", "9"})))}};
      case 18: return {pick<std::string>({"Floor", "Cast <to = 7>"}), {x}};
      case 19: return {"LayerNormalization <epsilon = 1e-12>", {x, constant(at::ones({last}))}};
      case 20:
      case 21:  // What Winograd's convolution takes, if there are enough channels.
        return {"Conv <pads = [1, 1, 1, 1]>", {x, constant(weights({16 + below(9), channels, 3, 3}))}};
      default:
        return {"BatchNormalization",
                {x, constant(at::randn({channels})), constant(at::randn({channels})), constant(at::randn({channels})),
                 constant(at::rand({channels}) + 1)}};
    }
  }

  void grow() {
    const auto [op, operands] = propose();
    Values arguments;
    std::vector<Twins> sources;
    for (const Constant& operand : operands) {
      if (twins.contains(operand.name) && operand.value.element_type() != ElementType::kFloat && op != "Cast <to = 1>")
        return;
      arguments.push_back(operand.value);
      sources.push_back(twins.contains(operand.name) ? twins.at(operand.name) : Twins(operand.value.tensor()));
    }
    const Model single = node_model(op, 21, arguments);
    Value result;
    try {
      result = run(Session(single, {.plan = PlanKind::kPlain}), arguments)[0];
    } catch (const Error&) {
      return;
    }
    const double largest = data_ == Data::kNormal ? 30 : 1e12;
    if (result.tensor().numel() > 100'000 || !(result.tensor().to(at::kDouble).abs() < largest).all().item<bool>())
      return;
    const Twins outcome(single, sources);
    if ((op == "Floor" || !result.tensor().is_floating_point()) && !outcome.is_certain()) return;
    Node& node = model.graph.nodes.emplace_back(single.graph.nodes[0]);
    for (size_t i = 0; i < operands.size(); ++i) {
      node.inputs[i] = operands[i].name;
      if (operands[i].name.starts_with('c')) model.graph.initializers.push_back(operands[i]);
    }
    node.outputs = {text("v{}", values_.size())};
    values_.push_back({node.outputs[0], result});
    twins.emplace(node.outputs[0], outcome);
  }

  std::mt19937 random_;
  Data data_;
  bool has_whole_weights_;
  std::vector<Constant> values_;
  int constants_ = 0;
};

TEST_CASE("Each element of a random graph is as exact as its own terms allow", "[fast]") {
  for (uint32_t seed = 0; seed < 400; ++seed) {
    const RandomGraph graph(seed);
    INFO("seed " << seed << ": " << join(graph.model.graph.nodes, " ", [](const Node& node) {
           return text("{}={}({})", node.outputs[0], node.op_type, join(node.inputs));
         }));
    keep_as_seed(graph.model, graph.inputs);
    const auto check = [&](const char* how, const SessionOptions& options) {
      const Values outputs = run(Session(graph.model, options), graph.inputs);
      for (size_t i = 0; i < outputs.size(); ++i) {
        const std::string& name = graph.model.graph.outputs[i].name;
        const std::string fault = graph.twins.at(name).judge(outputs[i].tensor());
        CAPTURE(how, name, fault);
        CHECK(fault.empty());
      }
    };
    check("fast", {.threads = 1 + static_cast<int>(seed % 3)});
    if (seed % 4 == 0) check("on the device", {.device = test_device()});
    if (seed % 4 == 1) check("plain", {.plan = PlanKind::kPlain});
    if (seed % 4 == 2) {
      const int levels = omp_get_max_active_levels();
      omp_set_max_active_levels(0);
      check("in a team of one thread", {.threads = 2});
      omp_set_max_active_levels(levels);
    }
  }
}

}  // namespace
}  // namespace rushlight::test
