#include "tests/support.h"

#include <cstdlib>

#include "rushlight/carrier.h"
#include "rushlight/device.h"
#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "tests/simulated_device.h"

namespace rushlight::test {
namespace {

Value deep_copy(const Value& value) {
  if (!value.is_tensor()) return value;
  const Carrier carrier(Carry::kBits, {&value, 1});
  return carrier.decode(carrier.encode(value).clone());
}

// A run in float64 gives doubles where the model declares a narrower real type.
Value narrowed_like(const Value& value, const Value& expected) {
  if (value.is_sequence() && !expected.sequence().items.empty()) {
    Sequence narrowed;
    for (const Value& item : value.sequence().items)
      narrowed.items.push_back(narrowed_like(item, expected.sequence().items[0]));
    return narrowed;
  }
  return value.is_tensor() && expected.is_tensor() && is_real(expected.tensor().scalar_type())
             ? convert(value.tensor(), expected.tensor().scalar_type())
             : value;
}

}  // namespace

TemporaryFolder::TemporaryFolder() {
  std::string pattern = (fs::temp_directory_path() / "rushlight test é XXXXXX").string();
  path_ = mkdtemp(pattern.data());
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Value of(std::string_view type, std::string_view literal) {
  return parse_literal(literal, {.element = element_type_from_name(type).value_or(ElementType::kUndefined)});
}

Model model_of(const std::string& source, int64_t opset, const std::map<std::string, Value>& weights) {
  Model model = Model::parse(text(R"(<ir_version: 10, opset_import: ["" : {}, "local" : 1]> {})", opset, source));
  for (const auto& [name, value] : weights) model.graph.initializers.push_back({name, value});
  return model;
}

Model node_model(const std::string& op, int64_t opset, const Values& inputs, size_t outputs) {
  Model model = Model::parse(text("<ir_version: 10, opset_import: [\"\" : 23]> one () => () {{ y = {} () }}", op));
  Node& node = model.graph.nodes[0];
  model.opsets[node.domain] = opset;
  node.outputs.clear();
  for (const Value& input : inputs) {
    node.inputs.push_back(input.is_none() ? "" : text("x{}", node.inputs.size()));
    if (!input.is_none()) model.graph.inputs.push_back({node.inputs.back(), Type::of(input)});
  }
  for (size_t i = 0; i < outputs; ++i) model.graph.outputs.push_back({node.outputs.emplace_back(text("y{}", i))});
  return model;
}

Values run(const Session& session, const Values& inputs, const RunOptions& options) {
  Feeds feeds;
  for (const Value& input : inputs) {
    if (!input.is_none()) feeds.emplace(session.inputs().at(feeds.size()).name, input);
  }
  return session.run(feeds, options);
}

Values on_device(Values values) {
  for (Value& value : values) value = move_to(test_device(), value);
  return values;
}

void keep_as_seed(Model model, const Values& inputs) {
  constexpr size_t kLargestSeed = 20'000;
  if (seed_folder.empty()) return;
  for (size_t next = 0; const Value& input : inputs) {
    if (input.element_type() != ElementType::kUndefined)
      model.graph.initializers.push_back({model.graph.inputs.at(next).name, input});
    next += input.is_none() ? 0 : 1;
  }
  const std::string bytes = model.to_bytes();
  if (bytes.size() <= kLargestSeed) write_file(seed_folder / text("{:x}.onnx", std::hash<std::string>{}(bytes)), bytes);
}

void check_equal(const Values& actual, const Values& expected, const Tolerance& tolerance) {
  REQUIRE(actual.size() == expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const std::string difference = find_difference(actual[i], expected[i], tolerance).value_or("");
    CAPTURE(i, difference);
    CHECK(difference.empty());
  }
}

void check_model(const Model& model, const Values& inputs, const Values& expected) {
  keep_as_seed(model, inputs);
  Values originals;
  for (const Value& input : inputs) originals.push_back(deep_copy(input));
  for (const PlanKind plan : {PlanKind::kPlain, PlanKind::kFast}) {
    INFO((plan == PlanKind::kFast ? "fast" : "plain") << " plan of " << model.graph.nodes.back().label());
    check_equal(run(Session(model, {.plan = plan}), inputs), expected);
    INFO("on the device");
    const Session session(model, {.plan = plan, .device = test_device()});
    check_equal(run(session, inputs), expected);
    check_equal(run(session, on_device(inputs)), expected);
  }
  INFO("in float64");
  Values wide = run(Session(model, {.plan = PlanKind::kPlain, .precision = Precision::kFloat64}), inputs);
  for (size_t i = 0; i < std::min(wide.size(), expected.size()); ++i) wide[i] = narrowed_like(wide[i], expected[i]);
  check_equal(wide, expected);
  check_equal(inputs, originals, {0, 0});
}

void check_plans_agree(const Model& model, const Values& inputs, double tolerance) {
  keep_as_seed(model, inputs);
  const Values expected = run(Session(model, {.plan = PlanKind::kPlain}), inputs);
  const Session fast(model, {.threads = 2});
  // The second run takes what the first has cached.
  for (int round = 0; round < 2; ++round) {
    const Values actual = run(fast, inputs);
    for (size_t i = 0; i < expected.size(); ++i) {
      const bool has_size =
          expected[i].is_tensor() && expected[i].tensor().is_floating_point() && expected[i].tensor().numel() > 0;
      const double size = has_size ? expected[i].tensor().nan_to_num(0, 0, 0).abs().max().item<double>() : 0;
      check_equal({actual.at(i)}, {expected[i]}, {tolerance, tolerance * size});
    }
  }
}

Names fast_operators(const Model& model) {
  const Session session(model);
  Names names;
  for (const Node* node : session.nodes())
    names.push_back(node->domain == "rushlight" ? "fused " + node->op_type : node->op_type);
  return names;
}

Names declined_operators(const Model& model, const Values& inputs) {
  struct Listener : Observer {
    Names names;
    void declined(const Node& node) override { names.push_back(node.op_type); }
  } listener;
  run(Session(model), inputs, {.observer = &listener});
  return listener.names;
}

}  // namespace rushlight::test
