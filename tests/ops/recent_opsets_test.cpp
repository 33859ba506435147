// What opsets 28 and 29 and the errata of Attention say, where the official cases do not show it. Expected values are
// worked out from the specifications.
#include <catch2/generators/catch_generators.hpp>

#include "tests/support.h"

namespace rushlight::test {
namespace {

void check_refusal(const std::string& op, const Values& inputs, const std::string& cause) {
  for (const PlanKind plan : {PlanKind::kPlain, PlanKind::kFast})
    CHECK_THROWS_WITH(run(Session(node_model(op, 29, inputs), {.plan = plan}), inputs), ContainsSubstring(cause));
}

// All scores are equal, so each query gives the mean of the values that it sees.
Values level_attention(int64_t batch, int64_t queries) {
  return {at::zeros({batch, 1, queries, 1}), at::zeros({batch, 1, 4, 1}),
          floats("[[1],[2],[4],[8]]").tensor().repeat({batch, 1, 1, 1})};
}

TEST_CASE("In a cache of fixed size, the queries are the last of the valid keys", "[ops]") {
  Values inputs = level_attention(2, 2);
  inputs.insert(inputs.end(), {{}, {}, {}, ints("[3,1]")});
  check_node("Attention <is_causal = 1>", 24, inputs, {floats("[[[[1.5],[2.3333333]]],[[[0],[1]]]]")});
  check_node("Attention <left_window_size = 0, right_window_size = 1>", 25, inputs,
             {floats("[[[[3],[4]]],[[[1],[1]]]]")});
}

TEST_CASE("A query that sees no key gives zeros in Attention, and NaN where Softmax is spelled out", "[ops]") {
  Values inputs = level_attention(1, 2);
  inputs.push_back(floats(R"([["-inf","-inf","-inf","-inf"],[0,0,"-inf","-inf"]])"));
  check_node("Attention", 23, inputs, {floats("[[[[0],[1.5]]]]")});
  const Model spelled = model_of(R"(g (float[1,1,2,1] q, float[1,1,4,1] k, float[1,1,4,1] v, float[2,4] mask) => (y) {
    keys = Transpose <perm = [0, 1, 3, 2]> (k)  scores = MatMul (q, keys)  masked = Add (scores, mask)
    weights = Softmax (masked)  y = MatMul (weights, v) })");
  check_model(spelled, inputs, {floats(R"([[[["nan"],[1.5]]]])")});
}

TEST_CASE("The loss of a confident prediction is not rounded to zero", "[ops]") {
  const PlanKind plan = GENERATE(PlanKind::kPlain, PlanKind::kFast);
  const int64_t width = GENERATE(2, 17, 3000);
  const int64_t axis = GENERATE(0, 1);
  const auto laid_out = [&](const Tensor& rows) { return axis == 0 ? rows.t().contiguous() : rows; };
  const Tensor x = at::full({2, width}, -25, at::kFloat);
  x[0][width - 1] = 5;
  x[1].narrow(0, 0, 2) = 5;  // Two are the largest.
  const Tensor others = at::tensor({width - 1, width - 2}).to(at::kDouble) * std::exp(-30.0);
  const Tensor expected = (x - 5) - (others + at::tensor({0.0, 1.0})).log1p().unsqueeze(1);
  const Session session(node_model(text("LogSoftmax <axis = {}>", axis), 13, {laid_out(x)}), {.plan = plan});
  check_equal(run(session, {laid_out(x)}), {laid_out(expected.to(at::kFloat))}, {1e-5, 0});
}

TEST_CASE("LogSoftmax keeps infinities and NaN in their rows", "[ops]") {
  check_node("LogSoftmax", 13, {floats(R"([[0,"-inf"],["-inf","-inf"],["inf",0],[0,"nan"]])")},
             {floats(R"([[0,"-inf"],["nan","nan"],["nan","nan"],["nan","nan"]])")});
}

TEST_CASE("What a dilated window overhangs under ceil_mode is not padding, and is not counted", "[ops]") {
  check_node(
      "AveragePool <kernel_shape = [5, 5, 5], strides = [3, 3, 3], dilations = [2, 2, 2], ceil_mode = 1, "
      "count_include_pad = 1>",
      22, {at::ones({1, 1, 11, 11, 11})}, {at::ones({1, 1, 2, 2, 2})});
}

TEST_CASE("A scattered mean neither overflows nor rounds up", "[ops]") {
  const std::string op = R"(ScatterElements <reduction = "mean">)";
  check_node(op, 29, {ints("[9223372036854775807,-3,5]"), ints("[0,1]"), ints("[9223372036854775805,0]")},
             {ints("[9223372036854775806,-2,5]")});
  check_node(op, 29, {of("uint64", "[18446744073709551615]"), ints("[0]"), of("uint64", "[2]")},
             {of("uint64", "[9223372036854775808]")});
  check_node(op, 29, {of("double", "[1e308,1e308]"), ints("[0,1,1]"), of("double", R"([1e308,1e308,"-inf"])")},
             {of("double", R"([1e308,"-inf"])")});
  check_refusal(op, {of("bool", "[true]"), ints("[0]"), of("bool", "[true]")}, "no mean of bool");
}

TEST_CASE("A remainder of zero has the divisor's sign", "[ops]") {
  const Values inputs{floats("[4,-4,0]"), floats("[-2,2,-1]")};
  const Tensor y = run(Session(node_model("Mod", 28, inputs)), inputs)[0].tensor();
  check_equal({y.signbit()}, {of("bool", "[true,false,true]")});
}

TEST_CASE("Gemm with constant weights takes an A of any rank from opset 29 on", "[ops]") {
  const auto model = [](int64_t opset) {
    return model_of("g (a) => (y) { y = Gemm <transB = 1> (a, b, c) }", opset,
                    {{"b", floats("[[1,2]]")}, {"c", floats("[10]")}});
  };
  check_model(model(29), {floats("[[[1,1]],[[2,3]]]")}, {floats("[[[13]],[[18]]]")});
  check_model(model(29), {floats("[1,1]")}, {floats("[13]")});
  CHECK_THROWS_WITH(run(Session(model(28)), {floats("[1,1]")}), ContainsSubstring("rank"));
}

TEST_CASE("A long LogCumSumExp goes on growing", "[ops]") {
  constexpr int64_t kLength = 100'000;
  const Values inputs{at::full({kLength}, 1000, at::kFloat)};
  check_equal(run(Session(node_model("LogCumSumExp", 29, inputs)), inputs),
              {(at::arange(1, kLength + 1, at::kDouble).log() + 1000).to(at::kFloat)}, {1e-7, 0});
}

TEST_CASE("The new operators refuse what does not fit, and say why", "[ops]") {
  check_refusal("SwiGLU", {floats("[1,2]"), floats("[1]")}, "one shape");
  check_refusal("GroupedMatMul", {floats("[[1]]"), floats("[[[1]]]"), ints("[[-1]]")}, "no group -1");
  const Value bytes = of("uint8", "[243]");
  check_refusal("Pack <bits = 7>", {bytes}, "243 is not below 128");
  check_refusal("Pack <bits = 8, radix = 3>", {bytes}, "either bits");
  check_refusal("Pack <radix = 2, group_size = 63>", {bytes}, "must fit in int64");
  check_refusal("Unpack <radix = 3, group_size = 5>", {bytes, ints("5")}, "not below 243");
  check_refusal("Unpack <bits = 3>", {bytes, ints("3")}, "3 codes need 2 words");
  check_refusal(R"(DequantizePacked <format = "gguf:q4_0", shape = [32]>)", {bytes}, "uint8[18]");
  check_refusal(R"(DequantizePacked <format = "gguf:q4_0", shape = [32, 1]>)", {bytes}, "multiple of 32");
  check_refusal(R"(DequantizePacked <format = "gguf:Q4_0", shape = [32]>)", {bytes}, "not a known format");
}

}  // namespace
}  // namespace rushlight::test
