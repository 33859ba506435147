// Runs that a device records and replays.
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <future>

#include "rushlight/device.h"
#include "rushlight/shape_cache.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

const RunOptions kCapturing{.may_capture = true};

// A model on the device and on the host. Its operator local.Seen passes its input on, and shows whether nodes ran.
class Watched {
 public:
  explicit Watched(const std::string& source, const std::map<std::string, Value>& weights = {},
                   bool seen_is_built_in = true)
      : registry_(make_registry(seen_is_built_in)),
        host_(model_of(source, 21, weights), {.plan = PlanKind::kPlain, .registry = &registry_}),
        device_(model_of(source, 21, weights), {.device = test_device(), .registry = &registry_}) {}

  const Session& session() const { return device_; }

  // Checks the results too.
  bool replays(const Values& inputs, const RunOptions& options = kCapturing) {
    const Values expected = run(host_, inputs);
    const int before = seen_;
    check_equal(run(device_, inputs, options), expected, {1e-4, 1e-4});
    return seen_ == before;
  }

  // How many runs in a row do not replay, up to a number that stands for all.
  static constexpr int kNever = 10;
  int runs_until_replay(const std::function<Values()>& draw) {
    int runs = 0;
    while (runs < kNever && !replays(draw())) ++runs;
    return runs;
  }

 private:
  Registry make_registry(bool seals) {
    Registry registry = standard_registry();
    registry
        .add("local:Seen", 1,
             [this](const Tensor& x) {
               ++seen_;
               return x;
             })
        .depends_on(Dependence::kInputs);
    if (seals) registry.seal();
    return registry;
  }

  std::atomic<int> seen_ = 0;
  Registry registry_;
  Session host_;
  Session device_;
};

const std::string kLayer = "g (float[N,M] x) => (y) { s = local.Seen (x)  t = Tanh (s)  y = Add (t, x) }";

TEST_CASE("Shapes that recur are replayed, with each run's own inputs and results", "[device]") {
  Watched model(R"(g (float[N,100] x, bool[N,100] m, float[N,100] z) => (y, same, n, flags, none)
    <int64[1] zero = {0}> {
    s = local.Seen (x)  p = MatMul (s, w)  q = Where (m, p, z)  y = Transpose (q)  same = Identity (z)  n = Shape (x)
    flags = Not (m)  none = Slice (x, zero, zero) })",
                {{"w", at::randn({100, 100})}});
  const auto draw = [](int64_t rows) {
    return Values{at::randn({rows, 100}), at::rand({rows, 100}) < 0.5, at::randn({100, rows}).t()};
  };
  for (int i = 0; i < Watched::kNever; ++i) CHECK_FALSE(model.replays(draw(2), {}));
  for (const int64_t rows : {2, 5}) CHECK(model.runs_until_replay([&] { return draw(rows); }) == 3);
  const Values inputs = draw(2);
  const Values first = run(model.session(), inputs);
  for (const int64_t rows : {2, 5, 2}) CHECK(model.replays(draw(rows), {}));
  check_equal(first, run(model.session(), inputs), {0, 0});
}

TEST_CASE("A token from the host is data to a replay, and is checked", "[device]") {
  Watched model("g (int64[1] i) => (y) { r = Gather (table, i)  y = local.Seen (r) }",
                {{"table", at::randn({50, 99})}});
  int64_t token = -3;
  CHECK(model.runs_until_replay([&] { return Values{int_tensor({token++})}; }) == 3);
  CHECK_THROWS_WITH(run(model.session(), {ints("[50]")}), ContainsSubstring("(Gather): an index is out of range"));
  CHECK(model.replays({ints("[49]")}));
}

TEST_CASE("A count or a condition from the host has a recording for each value", "[device]") {
  Watched model(R"(g (int64 n, bool c, float[100] x) => (y) <bool yes = {1}> {
    l = Loop (n, yes, x) <body = b (int64 i, bool go, float[100] s) => (on, t) {
      on = Identity (go)  f = Cast <to = 1> (i)  t = Add (s, f) }>
    r = If (c) <then_branch = t () => (a) { a = Neg (l) }, else_branch = e () => (b) { b = Sin (l) }>
    y = local.Seen (r) })");
  const auto with = [](const char* count, const char* condition) {
    return [=] { return Values{ints(count), of("bool", condition), at::randn({100})}; };
  };
  CHECK(model.runs_until_replay(with("3", "true")) == 6);
  CHECK(model.runs_until_replay(with("4", "true")) == 3);
  CHECK(model.runs_until_replay(with("3", "false")) == 3);
  CHECK(model.runs_until_replay(with("3", "true")) == 0);
}

TEST_CASE("A run that reads the device or leaves it is never replayed", "[device]") {
  const std::string body =
      GENERATE("r = Relu (s)  y = NonZero (r)", "y = SequenceConstruct (s)", "i = Cast <to = 7> (s)  y = MatMul (i, i)",
               "r = Abs (s)  y = Cast <to = 12> (r)",
               "m = ReduceSum (s)  r = Relu (m)  c = Cast <to = 9> (r)"
               "y = If (c) <then_branch = t () => (a) { a = Neg (s) }, else_branch = e () => (b) { b = Sin (s) }>");
  CAPTURE(body);
  Watched model("g (float[9,9] x) => (y) { s = local.Seen (x) " + body + "}");
  CHECK(model.runs_until_replay([] { return Values{at::randn({9, 9})}; }) == Watched::kNever);
  Watched next(kLayer);  // The capture that failed has left nothing behind.
  CHECK(next.runs_until_replay([] { return Values{at::randn({9, 9})}; }) == 3);
}

TEST_CASE("A user's operator and an observer see every run", "[device]") {
  const auto draw = [] { return Values{at::randn({9, 9})}; };
  CHECK(Watched(kLayer, {}, false).runs_until_replay(draw) == Watched::kNever);
  Watched model(kLayer);
  CHECK(model.runs_until_replay(draw) == 3);
  Observer observer;
  CHECK_FALSE(model.replays(draw(), {.observer = &observer}));
}

TEST_CASE("Random numbers are drawn anew in each run", "[device]") {
  const Session session(model_of(R"(g (float[100] x) => (y) <bool yes = {1}, int64 two = {2}> {
    y = Loop (two, yes, x) <body = b (int64 i, bool go, float[100] s) => (on, t) {
      on = Identity (go)  t = RandomNormalLike (s) }> })"),
                        {.device = test_device()});
  const Values inputs{at::ones({100})};
  CHECK_FALSE(run_replayed(session, inputs)[0].tensor().equal(run(session, inputs)[0].tensor()));
}

TEST_CASE("A replay keeps what the shape caches drop", "[device]") {
  Watched model(R"(g (float[1,1,N,N] x) => (y) <float[4] scales = {1,1,2,2}, int64 zero = {0}, int64 one = {1}> {
    s = local.Seen (x)  r = Resize <mode = "linear"> (s, , scales)  d = Size (r)  steps = Range (zero, d, one)
    f = Cast <to = 1> (steps)  shape = Shape (r)  g = Reshape (f, shape)  m = MeanVarianceNormalization (r)
    y = Add (m, g) })");
  const auto empty_the_caches = [] { ShapeCache<int>().insert({}, 0, kShapeCacheBudget - 1024); };
  const auto draw = [] { return Values{at::randn({1, 1, 9, 9})}; };
  CHECK(model.runs_until_replay(draw) == 3);
  empty_the_caches();
  CHECK(model.replays(draw()));
}

TEST_CASE("Shapes that recur only after many others are not recorded, and an idle recording goes", "[device]") {
  Watched model(kLayer);
  for (int run = 0; run < 400; ++run) CHECK_FALSE(model.replays({at::ones({1 + run % 80, 1})}));
  CHECK(model.runs_until_replay([] { return Values{at::randn({9, 9})}; }) == 3);
  for (int i = 0; i < 4200; ++i) run(model.session(), {at::ones({1, 1})}, kCapturing);
  CHECK_FALSE(model.replays({at::randn({9, 9})}));
}

TEST_CASE("Recordings keep to a share of the device's memory", "[device][simulated]") {
  device_capacity() = size_t{32} * 100'000;
  const auto restore = c10::make_scope_exit([] { device_capacity() = SIZE_MAX; });
  Watched model(kLayer);
  const auto runs_for = [&](int64_t rows) {
    return model.runs_until_replay([&] { return Values{at::randn({rows, 100})}; });
  };
  CHECK(runs_for(100) == Watched::kNever);  // The input, the Tanh and the sum take 40,000 bytes each.
  CHECK(runs_for(50) == 3);
  CHECK(runs_for(51) == 3);
  CHECK(runs_for(52) == Watched::kNever);
}

TEST_CASE("A recording made in inference mode serves outside it, and can be cancelled", "[device]") {
  Watched model("g (float[100] a, float[100] b) => (y) { s = Add (a, b)  y = local.Seen (s) }");
  const auto draw = [] { return Values{at::randn({100}), at::randn({100})}; };
  {
    const c10::InferenceMode inferring;
    CHECK(model.runs_until_replay(draw) == 3);
  }
  CHECK(model.replays(draw()));
  const std::stop_source stop;
  stop.request_stop();
  CHECK_THROWS_WITH(run(model.session(), draw(), {.stop = stop.get_token()}), ContainsSubstring("cancelled"));
}

TEST_CASE("Threads capture and replay on one stream, while others load and drop sessions", "[device]") {
  const Watched model(kLayer);
  const auto work = [&](int64_t thread) {
    bool is_right = true;
    for (int64_t i = 0; i < 100; ++i) {
      if (thread == 0) const Watched passing(kLayer);
      const Tensor x = at::randn({1 + i / 10, 100});
      is_right &= model.session().run({{"x", x}}, kCapturing)[0].tensor().cpu().allclose(x.tanh() + x, 1e-5, 1e-6);
    }
    return is_right;
  };
  std::vector<std::future<bool>> threads;
  for (const int64_t thread : {0, 1, 2, 3}) threads.push_back(std::async(std::launch::async, work, thread));
  for (auto& thread : threads) CHECK(thread.get());
}

}  // namespace
}  // namespace rushlight::test
