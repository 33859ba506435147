#include "tests/support.h"

namespace rushlight::test {
namespace {

Model counting_loop(const std::string& limit, const std::string& condition) {
  return model_of(text(R"(g (int64 n, bool go, float[2] x) => (last, all) <float one = {{1}}, int64 two = {{2}}> {{
    last, all = Loop ({}, {}, x) <body = b (int64 i, bool c, float[2] v) => (more, w, seen) {{
      more = Less (i, two)  w = Add (v, one)  seen = Concat <axis = 0> (v, x) }}> }})",
                       limit, condition));
}

TEST_CASE("Loop stops at its trip count or its condition", "[ops]") {
  const auto inputs = [](const char* trips, const char* go) {
    return Values{ints(trips), of("bool", go), floats("[0,5]")};
  };
  const Values three_trips{floats("[3,8]"), floats("[[0,5,0,5],[1,6,0,5],[2,7,0,5]]")};
  check_model(counting_loop("n", "go"), inputs("9", "true"), three_trips);
  check_model(counting_loop("\"\"", "go"), inputs("0", "true"), three_trips);
  check_model(counting_loop("n", "go"), inputs("1", "true"), {floats("[1,6]"), floats("[[0,5,0,5]]")});
  // This is how onnxscript writes a for loop with a break.
  check_model(counting_loop("n", "\"\""), inputs("9", "false"), three_trips);
  for (const Values& none : {inputs("0", "true"), inputs("5", "false")})
    check_model(counting_loop("n", "go"), none, {floats("[0,5]"), at::zeros({0, 4})});
}

TEST_CASE("A loop that never runs infers the shape of what it would have multiplied", "[ops]") {
  const Model model = model_of(R"(g (int64 n, float[N,30] x) => (y) {
    y = Loop (n, "") <body = b (int64 i, bool c) => (c, r) { p = MatMul (x, w)  r = Relu (p) }> })",
                               23, {{"w", at::ones({30, 7})}});
  check_model(model, {ints("0"), at::ones({5, 30})}, {at::zeros({0, 5, 7})});
}

TEST_CASE("Carried values may grow, swap or be sequences", "[ops]") {
  const Model model = model_of(R"(g (int64 n, float[1] a, float[1] b) => (grown, p, q, items) {
    none = SequenceEmpty ()
    grown, p, q, items = Loop (n, "", a, a, b, none) <body = body (i, c, all, u, v, s) => (c, more, v, u, t) {
      more = Concat <axis = 0> (all, v)  t = SequenceInsert (s, u) }> })");
  check_model(
      model, {ints("3"), floats("[1]"), floats("[2]")},
      {floats("[1,2,1,2]"), floats("[2]"), floats("[1]"), Sequence{{floats("[1]"), floats("[2]"), floats("[1]")}}});
}

TEST_CASE("Scan follows its axes and directions", "[ops]") {
  const Model model = model_of(R"(g (float[2] start, float[2,N] x) => (last, sums) {
    last, sums = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1], scan_output_axes = [1],
      scan_output_directions = [1], body = b (float[2] s, float[2] item) => (t, t) { t = Add (s, item) }> })");
  check_model(model, {floats("[0,100]"), floats("[[1,2,3],[4,5,6]]")},
              {floats("[6,115]"), floats("[[6,5,3],[115,111,106]]")});
  check_model(model, {floats("[0,100]"), at::zeros({2, 0})}, {floats("[0,100]"), at::zeros({2, 0})});
}

TEST_CASE("A branch reads values from any depth, and only the taken one runs", "[ops]") {
  const Model model = model_of(R"(g (bool outer, bool inner, float[2] x) => (y) <int64 far = {9}> {
    t = Neg (x)
    y = If (outer) <then_branch = a () => (u) { u = If (inner) <then_branch = c () => (t) { k = Abs (x) }, else_branch = d () => (w) { w = Mul (t, x) }> },
                    else_branch = b () => (v) { v = Gather (x, far) }> })");
  check_model(model, {of("bool", "true"), of("bool", "true"), floats("[1,2]")}, {floats("[-1,-2]")});
  check_model(model, {of("bool", "true"), of("bool", "false"), floats("[1,2]")}, {floats("[-1,-4]")});
}

TEST_CASE("Gradient differentiates through loops, in every real type", "[ops]") {
  for (const char* type : {"float16", "float", "double"}) {
    const Model model = model_of(text(R"(g ({} x) => (slope) <int64 n = {{2}}> {{
      y = Loop (n, "", x) <body = b (i, c, v) => (c, w) {{ w = Mul (v, x) }}>
      slope = ai.onnx.preview.training.Gradient <xs = ["x"], y = "y"> (x) }})",
                                      type));
    check_model(model, {of(type, "2")}, {of(type, "12")});
  }
}

}  // namespace
}  // namespace rushlight::test
