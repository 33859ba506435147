// What rules know of shapes is checked against what the plain plan then computes.
#include <catch2/generators/catch_generators.hpp>

#include "rushlight/rewrite.h"
#include "rushlight/value_files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using Claims = std::map<std::string, KnownShape>;

// What rules of this stage are told about each value that a node of the main graph reads or gives out.
Claims claims_about(Model model, Stage stage) {
  Claims claims;
  Registry registry = standard_registry();
  registry.add("test:Look", 1, [](const Value& x) { return x; });
  registry.add(Rule{"look", stage, {"test:Look"}, [&](const Node& node, const GraphView& graph) {
                      claims[node.name] = graph.shape(node.inputs[0]);
                      return std::nullopt;
                    }});
  model.opsets["test"] = 1;
  for (ValueInfo& output : model.graph.outputs) {
    model.graph.nodes.push_back({"Look", {output.name}, {output.name + " seen"}, {}, output.name, "test"});
    output.name += " seen";
  }
  const Session session(std::move(model), {.registry = &registry});
  return claims;
}

std::string claim_about_y(const std::string& source, Stage stage = Stage::kSimplify,
                          const std::map<std::string, Value>& weights = {}) {
  const KnownShape shape = claims_about(model_of(source, 23, weights), stage).at("y");
  return shape.sizes ? describe(*shape.sizes) : "unknown";
}

// Lists of integers become constants, so that rules can read them. `free_axis` of every other input is left open.
void vary(Model& model, Feeds& feeds, size_t free_axis) {
  std::erase_if(model.graph.inputs, [&](ValueInfo& input) {
    const auto fed = feeds.find(input.name);
    if (fed != feeds.end() && fed->second.element_type() == ElementType::kInt64 && fed->second.shape().size() <= 1) {
      model.graph.initializers.push_back({input.name, feeds.extract(fed).mapped()});
      return true;
    }
    if (input.type.shape && free_axis < input.type.shape->size()) (*input.type.shape)[free_axis].size.reset();
    return false;
  });
}

TEST_CASE("Every claim about a shape holds in the official cases", "[conformance][shapes]") {
  const size_t free_axis = GENERATE(1, 9);
  size_t checked = 0;
  for (const fs::path& folder : find_cases(conformance_folder())) {
    if (!fs::exists(folder / "test_data_set_0")) continue;
    Model model = Model::load(folder / "model.onnx");
    Feeds feeds = load_input_folder(folder / "test_data_set_0", Session(model, {.plan = PlanKind::kPlain}));
    vary(model, feeds, free_axis);
    model.graph.outputs.clear();
    for (const Node& node : model.graph.nodes) {
      for (const std::string& output : node.outputs) {
        if (!output.empty()) model.graph.outputs.push_back({output});
      }
    }
    const Claims claims = claims_about(model, Stage::kRequired);
    const Values results = Session(model, {.plan = PlanKind::kPlain}).run(feeds);
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& claimed = claims.at(model.graph.outputs[i].name).sizes;
      if (!claimed) continue;
      CAPTURE(folder, i, describe(*claimed), describe(results[i]));
      CHECK(std::ranges::equal(*claimed, results[i].shape(), [](int64_t claim, int64_t size) {
        return claim == KnownShape::kFree || claim == size;
      }));
      ++checked;
    }
  }
  CHECK(checked > 1000);
}

TEST_CASE("Shapes follow from inputs and constants, and from no other declaration", "[fast]") {
  CHECK(claim_about_y("g (float[N,3] a, float[5,1,1] b) => (y) { y = Add (a, b) }") == "[5,-1,3]");
  CHECK(claim_about_y("g (float[0,3] x) => (y) { y = Relu (x) }") == "[-1,3]");
  CHECK(claim_about_y("g (float[] x) => (float[2] y) <float[2] z> { z = Relu (x)  y = Relu (z) }") == "unknown");
  CHECK(claim_about_y("g (float[N,T,8] x) => (y) <int64[2] heads = {2, -1}> { s = Shape <end = 2> (x)  to = Concat "
                      "<axis = 0> (s, heads)  y = Reshape (x, to) }") == "[-1,-1,2,-1]");
  // An empty part is skipped whatever its sizes.
  CHECK(claim_about_y("g (float[N,3] a, float[N,4] b) => (y) { y = Concat <axis = 0> (a, b) }") == "[-1,-1]");
}

TEST_CASE("Shapes are known behind fused nodes too", "[fast]") {
  CHECK(claim_about_y(
            "g (float[N,3,9,9] x) => (y) { c = Conv <strides = [2, 2]> (x, w)  r = Relu (c)  y = MatMul (r, m) }",
            Stage::kFuse, {{"w", at::randn({5, 3, 3, 3})}, {"m", at::randn({4, 7})}}) == "[-1,5,4,7]");
}

TEST_CASE("A known rank lets a bias and an axis be understood", "[fast]") {
  const auto operators = [](const std::string& type, const std::string& nodes) {
    const Model model = model_of("g (" + type + " x) => (y) { " + nodes + " }", 23,
                                 {{"w", at::randn({4, 4})}, {"b", at::randn({1, 1, 4})}, {"v", at::randn({4})}});
    check_plans_agree(model, {at::randn({2, 3, 4})});
    return fast_operators(model);
  };
  const std::string biased = "p = MatMul (x, w)  s = Add (p, b)  y = Add (s, x)";
  CHECK(operators("float[N,T,4]", biased) == Names{"fused Linear"});
  CHECK(operators("float[]", biased) != Names{"fused Linear"});
  const std::string normalized = "y = LayerNormalization <axis = 2> (x, v)";
  CHECK(operators("float[N,T,4]", normalized) == Names{"fused Normalize"});
  CHECK(operators("float[]", normalized) == Names{"LayerNormalization"});
}

TEST_CASE("A default that contradicts its declaration misleads no rule", "[fast]") {
  const Tensor x = at::randn({2, 4, 4});
  const Session session(model_of("g (float[N,4] x, float[4] v) => (y) { y = LayerNormalization <axis = 1> (x, v) }", 23,
                                 {{"x", x}, {"v", at::zeros({4})}}));
  check_equal(session.run({{"v", at::ones({4})}}), {at::layer_norm(x, {4, 4})});
}

}  // namespace
}  // namespace rushlight::test
