// Recorded runs: CUDA graphs, or the simulated device's stand-in for them.
#include <catch2/generators/catch_generators.hpp>
#include <future>

#include "rushlight/device.h"
#include "rushlight/value_files.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// Two ordinary runs, one that records, and the first replay.
constexpr int kRunsToReplay = 4;

// A session with graphs. Its operator local.Twice counts its calls, which a replay does not make.
struct Counted {
  explicit Counted(const Model& model) : registry(standard_registry()) {
    const auto twice = [this](const Tensor& x) {
      ++calls;
      return x * 2;
    };
    registry.add("local:Twice", 1, twice).depends_on(Dependence::kInputs);
    registry.add("local:Undeclared", 1, twice);
    session.emplace(model, SessionOptions{.device = test_device(), .registry = &registry, .cuda_graphs = true});
  }

  bool replays(const Values& inputs, const Values& expected) {
    const int before = calls;
    check_equal(run(*session, inputs), expected, {1e-4, 1e-5});
    return calls == before;
  }

  std::atomic<int> calls = 0;
  Registry registry;
  std::optional<Session> session;
};

// It has a weight, a value that follows from a shape, a constant that comes from the host in each run, and a check.
Model lookup_model(const Tensor& table) {
  return model_of(R"(g (int64[N] i) => (y) <int64[1] width = {100}> {
    n = Shape (i)  s = Concat <axis = 0> (n, width)  ones = ConstantOfShape <value = float[1] {1}> (s)
    count = Cast <to = 1> (n)  rows = Gather (table, i)  a = Add (rows, ones)  b = Mul (a, count)  y = local.Twice (b) })",
                  21, {{"table", table}});
}
Tensor looked_up(const Tensor& table, const Tensor& indices) {
  return (table.index_select(0, indices) + 1) * indices.numel() * 2;
}

TEST_CASE("Runs whose shapes repeat are replayed, each on its own inputs", "[device]") {
  const Tensor table = at::randn({50, 100});
  Counted counted(lookup_model(table));
  std::vector<std::pair<Values, Tensor>> earlier;
  for (int round = 1; round < 2 * kRunsToReplay; ++round) {
    for (const int64_t count : {1, 20}) {
      const Tensor indices = at::randint(50, {count}, at::kLong);
      const int before = counted.calls;
      earlier.emplace_back(run(*counted.session, {indices}), looked_up(table, indices));
      CHECK((counted.calls == before) == (round >= kRunsToReplay));
    }
  }
  for (const auto& [actual, expected] : earlier) check_equal(actual, {expected});

  CHECK_THROWS_WITH(run(*counted.session, {ints("[50]")}), ContainsSubstring("(Gather): an index is out of range"));
  CHECK(counted.replays({ints("[-1]")}, {looked_up(table, int_tensor({49}))}));
}

TEST_CASE("A replay keeps what it reads, however many other shapes pass", "[device]") {
  const Tensor table = at::randn({50, 100});
  Counted counted(lookup_model(table));
  const Tensor indices = int_tensor({3, 4});
  for (int64_t other = 1; other < 150; ++other) {
    CHECK(counted.replays({indices}, {looked_up(table, indices)}) == (other >= kRunsToReplay));
    CHECK_FALSE(
        counted.replays({at::zeros({2 + other}, at::kLong)}, {looked_up(table, at::zeros({2 + other}, at::kLong))}));
  }
}

TEST_CASE("Threads share a replay", "[device]") {
  const Tensor table = at::randn({50, 100});
  const Counted counted(lookup_model(table));
  std::vector<std::future<bool>> threads;
  for (int64_t thread = 0; thread < 4; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      for (int64_t i = 0; i < 40; ++i) {
        const Tensor indices = at::full({1 + i % 3}, thread + i, at::kLong);
        if (find_difference(run(*counted.session, {indices})[0], looked_up(table, indices), {1e-5, 1e-6})) return false;
        synchronize(test_device());
      }
      return true;
    }));
  }
  for (auto& thread : threads) CHECK(thread.get());
  CHECK(counted.calls < 40);
}

TEST_CASE("A loop with a constant trip count is replayed", "[device]") {
  Counted counted(model_of(R"(g (float[100] x) => (y) <int64 n = {3}, bool yes = {1}> {
    y = Loop (n, yes, x) <body = b (int64 i, bool c, float[100] s) => (d, t) {
      d = Identity (c)  f = Cast <to = 1> (i)  u = Add (s, f)  t = local.Twice (u) }> })"));
  for (int round = 1; round <= kRunsToReplay; ++round) {
    const Tensor x = at::randn({100});
    CHECK(counted.replays({x}, {((x * 2 + 1) * 2 + 2) * 2}) == (round == kRunsToReplay));
  }
}

TEST_CASE("A run that the elements steer, or that may not repeat, is never replayed", "[device]") {
  const std::string body =
      GENERATE("t = local.Twice (x)  y = Slice (t, zero, n)",
               "t = local.Twice (x)  r = Range (start, size, step)  k = Less (r, n)  y = Compress (t, k)",
               "t = local.Undeclared (x)  y = Identity (t)",
               "t = local.Twice (x)  r = RandomUniformLike (x)  z = Floor (r)  y = Add (t, z)");
  CAPTURE(body);
  Counted counted(model_of(text(R"(g (float[100] x, int64[1] n) => (y)
    <int64[1] zero = {{0}}, int64 start = {{0}}, int64 size = {{100}}, int64 step = {{1}}> {{ {} }})",
                                body)));
  const bool is_cut = body.find(", n)") != std::string::npos;
  for (int64_t round = 1; round < 2 * kRunsToReplay; ++round) {
    const Tensor x = at::randn({100});
    CHECK_FALSE(counted.replays({x, int_tensor({round})}, {x.narrow(0, 0, is_cut ? round : 100) * 2}));
  }
}

TEST_CASE("Recordings take no more than their share of the device", "[device][simulated]") {
  device_capacity() = 80'000;
  Counted counted(model_of("g (float[N] x) => (y) { y = local.Twice (x) }"));
  device_capacity() = SIZE_MAX;
  const auto is_replayed = [&](int64_t size) {
    bool result = false;
    for (int round = 0; round < kRunsToReplay; ++round)
      result = counted.replays({at::ones({size})}, {at::full({size}, 2.0)});
    return result;
  };
  // An eighth is 10,000 bytes, and each recording holds an input and an output.
  CHECK_FALSE(is_replayed(2000));
  CHECK(is_replayed(600));
  CHECK(is_replayed(500));
  CHECK_FALSE(is_replayed(400));
}

TEST_CASE("A replay of each official case gives what its first run gave", "[device]") {
  size_t count = 0;
  for (const fs::path& folder : find_cases(conformance_folder() / "node")) {
    const std::string name = folder.filename().string();
    if (name.starts_with("test_bernoulli")) continue;      // They have no seed.
    if (name.starts_with("test_image_decoder")) continue;  // A build may have no decoder.
    CAPTURE(name);
    const Session session(folder / "model.onnx", {.device = test_device(), .cuda_graphs = true});
    const Feeds feeds = load_input_folder(folder / "test_data_set_0", session);
    const Values first = session.run(feeds);
    for (int round = 2; round < kRunsToReplay; ++round) session.run(feeds);
    check_equal(session.run(feeds), first);
    ++count;
  }
  CHECK(count > 1700);
}

}  // namespace
}  // namespace rushlight::test
