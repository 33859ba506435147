// tests/python/test_trace.py also runs traced graphs through ONNX's checker and ONNX Runtime.
#include "rushlight/trace.h"

#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace trace;
using enum ElementType;

Values replay(const Tracer& tracer, const Values& inputs) {
  return run(Session(Model::from_bytes(tracer.model().to_bytes())), inputs);
}

TEST_CASE("Traced values compute at once, and the graph takes other sizes", "[trace]") {
  Tracer tracer({.opset = GENERATE(11, 13, 21), .verify = true});
  const Traced x = tracer.input("x", at::randn({2, 3}));
  const Traced scores =
      (x.matmul(x.transpose(0, 1)) / 2 - 1).masked_fill(x.index({Slice{}, Slice{0, 1}}) > 9, 0).softmax(0);
  const Traced y = cat({scores.pow(2).cumsum(1), tracer.ones({x.size(0), 1})}, 1)
                       .reshape({-1})
                       .index({NewAxis{}, Slice{.step = -2}})
                       .repeat({2, 1});
  tracer.output("y", y);
  const auto expected = [](const Tensor& t) {
    const Tensor wide = at::cat({(t.mm(t.t()) / 2 - 1).softmax(0).square().cumsum(1), at::ones({t.size(0), 1})}, 1);
    return wide.flatten().flip(0).slice(0, 0, {}, 2).unsqueeze(0).repeat({2, 1});
  };
  check_equal({y.value()}, {expected(x.tensor())});
  const Tensor other = at::randn({5, 4});
  check_equal(replay(tracer, {other}), {expected(other)});
}

TEST_CASE("The schema gives constants their type and nodes their outputs", "[trace]") {
  Tracer tracer;
  const Traced x = tracer.input("x", of("int32", "[3,1,2]"));
  const Outputs best = tracer.op("TopK", {x + 1, Ints{2}});
  check_equal({best.at(0).value(), best.at(1).value()}, {of("int32", "[4,3]"), ints("[0,2]")});
  CHECK(tracer.op("Split", {x, Ints{1, 2}}).size() == 2);
  check_equal({apply("LeakyRelu", {-x.to(kFloat)}, {{"alpha", 2}}).value()}, {floats("[-6,-2,-4]")});
  check_equal({(tracer.input("s", of("string", R"(["a"])")) + "b").value()}, {of("string", R"(["ab"])")});
  check_equal({((x > 1) && (x != 3)).any().value(), (x > 1).all().value()}, {of("bool", "true"), of("bool", "false")});
  CHECK_THROWS_WITH(x * 0.5, ContainsSubstring("0.5 does not fit int32"));
  CHECK_THROWS_WITH(x + x.to(kFloat), ContainsSubstring("convert it with to()"));
  CHECK_THROWS_WITH(apply("Softmax", {x.to(kFloat)}, {{"axes", 0}}), ContainsSubstring("no attribute 'axes'"));
  CHECK_THROWS_WITH(x + Tracer().constant(of("int32", "1")), ContainsSubstring("another tracer"));
}

TEST_CASE("An input may be only a type", "[trace]") {
  Tracer tracer;
  const Traced y = tracer.input("x", tensor_type(kFloat, {-1, 3})).matmul(at::ones({3, 7})).unsqueeze(0);
  CHECK(describe(y.type()) == "float[1,?,7]");
  CHECK_THROWS_WITH(y.value(), ContainsSubstring("has no value"));
  tracer.output("y", y);
  check_equal(replay(tracer, {at::ones({2, 3})}), {at::full({1, 2, 7}, 3.0)});
}

TEST_CASE("Lambdas become Loop, If, Scan and functions", "[trace]") {
  Tracer tracer({.verify = true});
  const Traced start = tracer.input("start", ints("4"));
  const auto halve = tracer.function("Halve", [](const TracedList& x) { return TracedList{x[0] / 2}; });
  std::optional<Traced> leaked;
  const TracedList collatz = tracer.loop(std::nullopt, {start}, [&](const Traced&, const TracedList& states) {
    const Traced& n = states[0];
    leaked = tracer.branch(n % 2 == 0, [&] { return halve({n}); }, [&] { return TracedList{3 * n + 1}; })[0];
    return Step{{*leaked}, {*leaked}, *leaked != 1};
  });
  const TracedList sums = tracer.scan({start}, {collatz[1]}, [](const TracedList& total, const TracedList& item) {
    return Step{{total[0] + item[0]}, {total[0]}};
  });
  tracer.output("path", collatz[1]);
  tracer.output("total", sums[0]);
  check_equal({sums[1].value()}, {ints("[4,6]")});
  check_equal(replay(tracer, {ints("6")}), {ints("[3,10,5,16,8,4,2,1]"), ints("55")});
  CHECK(tracer.model().functions.size() == 1);
  CHECK_THROWS_WITH(*leaked + 1, ContainsSubstring("exists only there"));
  // The branch that is not taken would fail.
  CHECK(to_int(tracer.branch(
                         start > 0, [&] { return TracedList{start}; }, [&] { return TracedList{start / 0}; })[0]
                   .tensor()) == 4);
}

TEST_CASE("A model is inlined at the tracer's opset, with its weights stored once", "[trace]") {
  const Tensor w = at::randn({2, 8, 16});
  const Model old = model_of(
      "g (float[2,8,16] x) => (float[1,2,8,16] y) { t = Add (x, w)  s = Softmax (t)  y = Unsqueeze <axes = [0]> (s) }",
      11, {{"w", w}});
  const auto expected = [&](const Tensor& x) { return (x + w).flatten(1).softmax(1).view({1, 2, 8, 16}); };
  Tracer tracer({.verify = true});
  tracer.output("t", tracer.call(old, {tracer.call(old, {tracer.input("y", at::randn({2, 8, 16}))})[0][0]})[0]);
  const Tensor x = at::randn({2, 8, 16});
  check_equal(replay(tracer, {x}), {expected(expected(x)[0])});
  CHECK(std::ranges::count_if(tracer.model().graph.initializers,
                              [](const Constant& c) { return c.value.shape().size() == 3; }) == 1);
}

TEST_CASE("One operator becomes a model, with tables as maps", "[trace]") {
  const Value words = of("string", R"(["b","c"])");
  const Model encoder = op_model("ai.onnx.ml:LabelEncoder", {words},
                                 {{"map", std::map<std::string, int64_t>{{"a", 1}, {"b", 2}}}, {"default_int64", 9}});
  check_equal(run(Session(encoder), {words}), {ints("[2,9]")});
  const Model vectors = op_model("ai.onnx.contrib:StringToVector", {words},
                                 {{"map", std::map<std::string, Ints>{{"b", {1, 2}}}}, {"unk", "0 0"}});
  check_equal(run(Session(vectors), {words}), {ints("[[1,2],[0,0]]")});
}

TEST_CASE("Verifying names the first step that a replay does not repeat", "[trace]") {
  Registry registry = standard_registry();
  registry.add("my:Drift", 1, [calls = std::make_shared<int>()](const Tensor& x) { return x + ++*calls; });
  Tracer tracer({.verify = true, .registry = &registry});
  tracer.output("y", -apply("my:Drift", {tracer.input("x", floats("[1]")) * 2}));
  CHECK_THROWS_WITH(tracer.model(), ContainsSubstring("first differs from the trace at node 'Drift'"));
}

}  // namespace
}  // namespace rushlight::test
