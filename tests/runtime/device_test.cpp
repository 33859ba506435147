// Where values are placed, on the simulated device. The conformance and operator tests run on it too.
#include <catch2/generators/catch_generators.hpp>

#include "rushlight/value_files.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// How often the host had read from the device when the last node ended.
class ReadCounter final : public Observer {
 public:
  void after(const Node& /*node*/, const Call& /*call*/) override { reads = traffic().reads; }
  int64_t reads = -1;
};

int64_t reads_before_outputs(const Session& session, const Feeds& feeds) {
  traffic() = {};
  ReadCounter counter;
  session.run(feeds, {.observer = &counter});
  return counter.reads;
}

TEST_CASE("The simulated device is as strict as CUDA", "[device]") {
  const Tensor x = at::ones({2, 2}).to(simulated_device());
  CHECK_THROWS_AS(x + at::ones({2, 2}), c10::Error);
  CHECK_THROWS_AS(x.to(at::kLong).mm(x.to(at::kLong)), c10::NotImplementedError);
  traffic() = {};
  CHECK((x + x).sum().item<float>() == 8);
  CHECK(traffic().reads == 1);
}

TEST_CASE("Weights move once, and device tensors pass without a copy", "[device]") {
  const Model model = model_of(R"(g (float[N,64] x) => (y) <int64[1] rest = {-1}, float two = {2}> {
    p = MatMul (x, w)  a = Add (p, b)  n = Shape <end = 1> (a)  s = Concat <axis = 0> (rest, n)  r = Reshape (a, s)  y = Mul (r, two) })",
                               21, {{"w", at::eye(64)}, {"b", at::ones({64})}});
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = simulated_device()});
  const Tensor x = at::ones({3, 64}).to(simulated_device());
  traffic() = {};
  const Value y = session.run({{"x", x}})[0];
  CHECK((traffic().reads == 0 && traffic().bytes_written == 0));
  CHECK(y.tensor().device() == simulated_device());
  check_equal({y}, {at::full({64, 3}, 4.0)});
}

TEST_CASE("A loop with a fixed trip count reads nothing from the device", "[device]") {
  const Model model = model_of(R"(g (int64 n, float[4,100] x) => (y, rows) <bool yes = {1}, int64 four = {4}> {
    y, rows = Loop (n, yes, x) <body = b (int64 i, bool c, float[4,100] s) => (d, t, row) {
      d = Identity (c)  t = Tanh (s)  k = Mod (i, four)  row = Gather (t, k) }> })");
  const Session session(model, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = simulated_device()});
  CHECK(reads_before_outputs(session, {{"n", ints("50")}, {"x", at::ones({4, 100})}}) == 0);
}

TEST_CASE("What the device lacks runs on the host, and is listed", "[device]") {
  const Model model = model_of("g (int64[3,3] x) => (y) { y = MatMul (x, x) }");
  check_equal(run(Session(model, {.device = simulated_device()}), {at::ones({3, 3}, at::kLong)}),
              {at::full({3, 3}, 3, at::kLong)});
  CHECK(host_nodes(model) == Names{"the node of 'y' (MatMul) on int64"});

  Registry registry = standard_registry();
  registry.add("local:Square", 1, [](const Tensor& x) { return x.mm(x); });
  const Session custom(model_of("g (int64[3,3] x) => (y) { y = local.Square (x) }"),
                       {.device = simulated_device(), .registry = &registry});
  check_equal(run(custom, {at::ones({3, 3}, at::kLong)}), {at::full({3, 3}, 3, at::kLong)});
}

TEST_CASE("A bad index and a full device are errors that leave the session working", "[device]") {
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
                       {.device = simulated_device(), .precision = precision, .registry = &registry}),
               {});
  };
  check_equal(seen(Precision::kModel), {ints("[1,0]")});
  check_equal(seen(Precision::kTF32), {ints("[0,1]")});
  CHECK_FALSE((allows() || at::NoTF32Guard::should_disable_tf32()));
}

TEST_CASE("The fast plan uses libtorch's fused kernels on a device, and keeps NaN", "[device]") {
  const std::string weights = GENERATE("k = Identity (e)", "n = IsNaN (e)  k = Where (n, zero, e)");
  const Model model = model_of(text(R"(g (float[1,2,4,8] x, float[4,4] mask) => (y) <float zero = {{0}}> {{
    p = MatMul (x, w)  q = Add (p, b)  h = LayerNormalization (q, b)  t = Transpose <perm = [0,1,3,2]> (h)
    s = MatMul (h, t)  m = Add (s, mask)  e = Softmax (m)  {}  y = MatMul (k, x) }})",
                                    weights),
                               21, {{"w", at::randn({8, 8})}, {"b", at::randn({8})}});
  const Session session(model, {.device = simulated_device()});
  CHECK(join(session.nodes(), " ", [](const Node* node) { return node->op_type; }) ==
        "Addmm Normalize Transpose Attention");
  const Tensor x = at::randn({1, 2, 4, 8});
  const Tensor mask =
      at::zeros({4, 4}).index_fill(0, int_tensor({1}), -HUGE_VAL).index_fill(1, int_tensor({2}), -HUGE_VAL);
  for (const double planted : {0.0, double{NAN}, HUGE_VAL}) {
    x[0][1][3][0] = planted;
    check_equal(run(session, {x, mask}), run(Session(model, {.plan = PlanKind::kPlain}), {x, mask}), {1e-4, 1e-5});
  }
}

// For large models: set RUSHLIGHT_MODEL to one that has its inputs in a .npz file beside it.
TEST_CASE("A network reads nothing from the device before its outputs", "[.network]") {
  const char* given = std::getenv("RUSHLIGHT_MODEL");
  REQUIRE(given != nullptr);
  const Feeds feeds = load_npz(fs::path(given).replace_extension(".npz"));
  const Session session(given, {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast), .device = simulated_device()});
  CHECK(reads_before_outputs(session, feeds) == 0);
  check_equal(session.run(feeds), Session(given).run(feeds), {1e-3, 1e-3});
}

}  // namespace
}  // namespace rushlight::test
