// Where values are placed, on the simulated device. The conformance and operator tests run on it too.
#include <c10/util/ScopeExit.h>

#include <catch2/generators/catch_generators.hpp>

#include "rushlight/value_files.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// Only the simulated device counts traffic, and can be made small. These tests are tagged [simulated].
int64_t waits_before_outputs(const Session& session, const Feeds& feeds) {
  WaitCounter counter;
  session.run(feeds, {.observer = &counter});
  return counter.waits;
}

// What a host does that sets torch.backends.cuda.matmul.allow_tf32.
[[nodiscard]] auto allow_tf32() {
  const auto set = [](at::Float32Precision precision) {
    at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL, precision);
  };
  const auto before = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  set(at::Float32Precision::TF32);
  return c10::make_scope_exit([=] { set(before); });
}

TEST_CASE("The simulated device is as strict as CUDA", "[device][simulated]") {
  const Tensor x = at::ones({2, 2}).to(simulated_device());
  CHECK_THROWS_AS(x + at::ones({2, 2}), c10::Error);
  CHECK_THROWS_AS(x.to(at::kLong).mm(x.to(at::kLong)), c10::NotImplementedError);
  traffic() = {};
  CHECK((x + x).sum().item<float>() == 8);
  CHECK(traffic().waits == 1);
}

TEST_CASE("Weights move once, and device tensors pass without a copy", "[device][simulated]") {
  const Model model = model_of(R"(g (float[N,64] x) => (y) <int64[1] rest = {-1}, float two = {2}> {
    p = MatMul (x, w)  a = Add (p, b)  n = Shape <end = 1> (a)  s = Concat <axis = 0> (rest, n)  r = Reshape (a, s)  y = Mul (r, two) })",
                               21, {{"w", at::eye(64)}, {"b", at::ones({64})}});
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = simulated_device()});
  const Tensor x = at::ones({3, 64}).to(simulated_device());
  traffic() = {};
  const Value y = session.run({{"x", x}})[0];
  CHECK((traffic().waits == 0 && traffic().bytes_written == 0));
  CHECK(y.tensor().device() == simulated_device());
  check_equal({y}, {at::full({64, 3}, 4.0)});
}

TEST_CASE("A loop with a fixed trip count never waits for the device", "[device][simulated]") {
  const Model model = model_of(R"(g (int64 n, float[4,100] x) => (y, rows) <bool yes = {1}, int64 four = {4}> {
    y, rows = Loop (n, yes, x) <body = b (int64 i, bool c, float[4,100] s) => (d, t, row) {
      d = Identity (c)  t = Tanh (s)  k = Mod (i, four)  g = Gather (t, k)  f = Cast <to = 1> (i)  row = Add (g, f) }> })");
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = simulated_device()});
  CHECK(waits_before_outputs(session, {{"n", ints("50")}, {"x", at::ones({4, 100})}}) == 0);
}

TEST_CASE("What the device lacks runs on the host, and is listed", "[device]") {
  const Model model = model_of("g (int64[3,3] x) => (y) { y = MatMul (x, x) }");
  check_equal(run(Session(model, {.device = test_device()}), {at::ones({3, 3}, at::kLong)}),
              {at::full({3, 3}, 3, at::kLong)});
  CHECK(host_nodes(model) == Names{"the node of 'y' (MatMul) on int64"});

  Registry registry = standard_registry();
  registry.add("local:Square", 1, [](const Tensor& x) { return x.mm(x); });
  const Session custom(model_of("g (int64[3,3] x) => (y) { y = local.Square (x) }"),
                       {.device = test_device(), .registry = &registry});
  check_equal(run(custom, {at::ones({3, 3}, at::kLong)}), {at::full({3, 3}, 3, at::kLong)});
}

TEST_CASE("A bad index and a full device are errors that leave the session working", "[device][simulated]") {
  const Session session(
      model_of("g (int64[N] i) => (y) { y = Gather (table, i) }", 21, {{"table", at::ones({10, 100})}}),
      {.device = simulated_device()});
  CHECK_THROWS_WITH(run(session, {ints("[3,10]")}), ContainsSubstring("(Gather): an index is out of range"));
  device_capacity() = 10'000;
  CHECK_THROWS_WITH(run(session, {at::zeros({500}, at::kLong)}), ContainsSubstring("out of memory"));
  device_capacity() = SIZE_MAX;
  check_equal(run(session, {ints("[-10]")}), {at::ones({1, 100})});
}

TEST_CASE("TF32 is off during a run unless it is asked for, and the process keeps its settings", "[device]") {
  const auto allows = [] {
    return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
           at::Float32Precision::TF32;
  };
  Registry registry = standard_registry();
  registry.add("local:Settings", 1, [&] { return int_tensor({at::NoTF32Guard::should_disable_tf32(), allows()}); });
  const auto seen = [&](Precision precision) {
    return run(Session(model_of("g () => (y) { y = local.Settings () }"),
                       {.device = test_device(), .precision = precision, .registry = &registry}),
               {});
  };
  check_equal(seen(Precision::kModel), {ints("[1,0]")});
  check_equal(seen(Precision::kTF32), {ints("[0,1]")});
  CHECK_FALSE((allows() || at::NoTF32Guard::should_disable_tf32()));
}

TEST_CASE("The fast plan fuses on a device, and keeps NaN", "[device]") {
  const std::string weights = GENERATE("k = Identity (e)", "n = IsNaN (e)  k = Where (n, zero, e)");
  const Model model = model_of(text(R"(g (float[1,2,4,8] x, float[4,4] mask) => (y) <float zero = {{0}}> {{
    p = MatMul (x, w)  q = Add (p, b)  h = LayerNormalization (q, b)  t = Transpose <perm = [0,1,3,2]> (h)
    s = MatMul (h, t)  m = Add (s, mask)  e = Softmax (m)  {}  y = MatMul (k, x) }})",
                                    weights),
                               21, {{"w", at::randn({8, 8})}, {"b", at::randn({8})}});
  const Session session(model, {.device = test_device()});
  CHECK(join(session.nodes(), " ", [](const Node* node) { return node->op_type; }) ==
        "MatMul Add Normalize Transpose Attention");
  const Tensor x = at::randn({1, 2, 4, 8});
  const Tensor mask =
      at::zeros({4, 4}).index_fill(0, int_tensor({1}), -HUGE_VAL).index_fill(1, int_tensor({2}), -HUGE_VAL);
  for (const double planted : {0.0, double{NAN}, HUGE_VAL}) {
    x[0][1][3][0] = planted;
    check_equal(run(session, {x, mask}), run(Session(model, {.plan = PlanKind::kPlain}), {x, mask}), {1e-4, 1e-5});
  }
}

TEST_CASE("A mask of the lowest float gives the mean of the values, and many scores are taken in parts", "[device]") {
  const Model model = model_of(
      "g (float[1,2,L,8] q, float[1,2,S,8] k, float[1,2,S,8] v, float[L,S] mask) => (y) { y = Attention (q, k, v, "
      "mask) }");
  const Session session(model, {.device = test_device()});
  const auto [length, keys] = GENERATE(std::pair(4, 16), std::pair(4100, 8200));
  const Tensor q = at::randn({1, 2, length, 8});
  const Tensor k = at::randn({1, 2, keys, 8});
  const Tensor v = at::randn({1, 2, keys, 8}) + 1;
  const Tensor mask = at::zeros({length, keys});
  mask[-1].fill_(std::numeric_limits<float>::lowest());
  const Tensor y = run(session, {q, k, v, mask})[0].tensor().cpu();
  check_equal({y.select(2, -1)}, {v.mean(2)}, {1e-4, 1e-5});
  const Tensor rows = int_tensor({0, length - 2});
  check_equal({y.index_select(2, rows)}, {at::scaled_dot_product_attention(q.index_select(2, rows), k, v)},
              {1e-4, 1e-5});
}

TEST_CASE("A host that allows TF32 does not lower a run's precision", "[device]") {
  const std::string body =
      GENERATE("p = MatMul (x, w)  y = Add (p, b)", "m = Flatten <axis = 2> (x)  y = Gemm (m, w, b)",
               "y = RNN <hidden_size = 128> (x, r, r)",
               "h = Concat <axis = 0> (r, r, r)  g = Reshape (h, gates)  y = GRU <hidden_size = 128> (x, g, g)",
               "t = Transpose <perm = [0,2,1]> (x)  f = Transpose <perm = [1,2,0]> (r)  y = Conv (t, f, b)");
  const Tensor w = at::randn({128, 128}) / 16;
  const Model model = model_of(text("g (float[2,128,128] x) => (y) <int64[3] gates = {{1,384,128}}> {{ {} }}", body),
                               21, {{"w", w}, {"r", w.unsqueeze(0)}, {"b", at::randn({128})}});
  const Tensor x = at::randn({2, 128, 128});
  const Tensor exact =
      run(Session(model, {.plan = PlanKind::kPlain, .precision = Precision::kFloat64}), {x})[0].tensor();
  const auto restore = allow_tf32();
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = test_device()});
  CAPTURE(body);
  check_equal(run(session, {x}), {exact.to(at::kFloat)}, {0, 2e-5});  // TF32 would be about 1e-3 off.
}

TEST_CASE("No kernel of the device is given a bad index", "[device]") {
  struct Case {
    std::string op;
    int64_t opset;
    Values inputs;
  };
  const Tensor table = at::ones({3, 4});
  const Tensor cache = at::ones({1, 3, 4});
  const Tensor token = at::ones({1, 1, 4});
  const Tensor past = at::ones({1, 1, 2, 4});
  const Tensor bad = at::full({1, 1}, GENERATE(7, -9), at::kLong);
  const Tensor one = at::ones({1, 1});
  const std::vector<Case> cases{
      {"Gather", 13, {table, bad}},
      {"GatherElements", 13, {table, bad}},
      {"GatherND", 13, {table, bad}},
      {"ScatterElements", 18, {table, bad, one}},
      {"ScatterND", 18, {table, bad, at::ones({1, 4})}},
      {"TensorScatter", 24, {cache, token, bad[0]}},
      {"TensorScatter", 24, {cache, at::ones({1, 2, 4}), ints("[2]")}},
      {"TensorScatter", 24, {cache, at::ones({1, 4, 4})}},
      {"RotaryEmbedding", 23, {token.unsqueeze(0), table, table, bad}},
      {"NegativeLogLikelihoodLoss", 13, {at::ones({1, 4}), bad[0]}},
      {"SoftmaxCrossEntropyLoss", 13, {at::ones({1, 4}), bad[0]}},
      {"MaxUnpool <kernel_shape = [2]>", 11, {one.unsqueeze(0), bad.unsqueeze(0)}},
      {"com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>",
       1,
       {token, token, token, past, past, bad[0].to(at::kInt), of("int32", "3")}},
  };
  traffic() = {};
  for (const auto& [op, opset, inputs] : cases) {
    CAPTURE(op);
    const Model model = node_model(op, opset, inputs);
    const auto names_the_node = ContainsSubstring(model.graph.nodes[0].op_type);
    CHECK_THROWS_WITH(run(Session(model), inputs), names_the_node);
    CHECK_THROWS_WITH(run(Session(model, {.device = test_device()}), on_device(inputs)), names_the_node);
    CHECK(traffic().bad_indices == 0);
  }
  check_equal({table.to(test_device()) * 2}, {table * 2});  // A real device still works.
}

TEST_CASE("Integer arithmetic on the device is the host's, and fails as that does", "[device]") {
  const std::string op = GENERATE("Div", "Mod", "Mod <fmod = 1>", "Pow");
  const at::ScalarType dtype = GENERATE(at::kByte, at::kChar, at::kShort, at::kInt, at::kLong);
  CAPTURE(op, dtype);
  const int64_t lowest = INT64_MIN >> (64 - bit_width(dtype));
  const Tensor numbers = int_tensor({lowest, -(lowest + 1), -7, -2, -1, 1, 2, 3, 7, 63}).to(dtype);
  const Values inputs{numbers.unsqueeze(1), numbers};
  const Model model = node_model(op, 14, inputs);
  const Session session(model, {.device = test_device()});
  check_equal(run(session, on_device(inputs)), run(Session(model), inputs));
  if (op == "Pow" && dtype == at::kByte) return;  // No exponent is negative.
  const Values with_zero = op == "Pow" ? Values{inputs[0].tensor() * 0, numbers} : Values{inputs[0], numbers * 0};
  CHECK_THROWS_WITH(run(session, on_device(with_zero)), ContainsSubstring("integer division by zero"));
}

TEST_CASE("Attention over a cache that is longer than its contents never waits for the device", "[device]") {
  const Tensor past = at::randn({2, 1, 6, 8});
  const Values inputs{at::randn({2, 1, 16}), at::randn({2, 1, 8}), at::randn({2, 1, 8}), past, -past,
                      of("int32", "[2,4]"),  of("int32", "5")};
  const Model model = node_model("com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>", 1, inputs, 3);
  const Session session(model, {.device = test_device()});
  Values placed = on_device(inputs);
  placed.back() = inputs.back();
  WaitCounter counter;
  check_equal(run(session, placed, {.observer = &counter}), run(Session(model), inputs));
  CHECK(counter.waits == 0);
}

// For large models: set RUSHLIGHT_MODEL to one that has its inputs in a .npz file beside it.
TEST_CASE("A network reads nothing from the device before its outputs", "[.network]") {
  const char* given = std::getenv("RUSHLIGHT_MODEL");
  REQUIRE(given != nullptr);
  const Feeds feeds = load_npz(fs::path(given).replace_extension(".npz"));
  const Session session(given, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = simulated_device()});
  CHECK(waits_before_outputs(session, feeds) == 0);
  check_equal(session.run(feeds), Session(given).run(feeds), {1e-3, 1e-3});
}

}  // namespace
}  // namespace rushlight::test
