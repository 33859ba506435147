// Files and loads that must be refused, or survived.
#include <malloc.h>

#include <catch2/generators/catch_generators.hpp>
#include <thread>

#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace std::string_literals;

TEST_CASE("Files that are mistaken for a model or a tensor are named", "[runtime]") {
  const auto [content, kind] = GENERATE(
      table<std::string, std::string>({{"version https://git-lfs.github.com/spec/v1\noid sha256:", "Git LFS pointer"},
                                       {"\n<!DOCTYPE html><html>", "HTML page"},
                                       {"PK\x03\x04 archive/data.pkl", "PyTorch checkpoint"},
                                       {"\x80\x02\x8a\x0al\xfc", "PyTorch checkpoint"},
                                       {"\x10\0\0\0\0\0\0\0{\"w\":{}}"s, "safetensors"},
                                       {"", "empty"}}));
  const TemporaryFolder folder;
  for (const char* name : {"m.onnx", "x.npy", "x.pb", "x.json", "x.npz"}) write_file(folder / name, content);
  CHECK_THROWS_WITH(Model::load(folder / "m.onnx"), ContainsSubstring(kind));
  for (const char* name : {"x.npy", "x.pb", "x.json"})
    CHECK_THROWS_WITH(load_value(folder / name, Type::of(floats("1"))), ContainsSubstring(kind));
  CHECK_THROWS_WITH(load_polygraphy(folder / "x.json"), ContainsSubstring(kind));
  if (!content.starts_with("PK")) CHECK_THROWS_WITH(load_npz(folder / "x.npz"), ContainsSubstring(kind));
}

TEST_CASE("Functions that would expand without measure are refused before they do", "[runtime]") {
  std::string source = "g (float x) => (y) { y = local.F40 (x) }";
  for (int i = 0; i <= 40; ++i) {
    source +=
        text(R"( <domain: "local", opset_import: ["" : 21, "local" : 1]> F{} (a) => (c) {{ b = {} (a)  c = {} (b) }})",
             i, i == 0 ? "Neg" : text("local.F{}", i - 1), i == 0 ? "Neg" : text("local.F{}", i - 1));
  }
  CHECK_THROWS_WITH(Session(model_of(source)), ContainsSubstring("expand to more than"));
}

TEST_CASE("A tensor above the limit is refused, whichever way its size comes about", "[runtime]") {
  const std::string body = GENERATE("y = ConstantOfShape (n)", "y = Expand (x, n)", "y = Tile (x, n)",
                                    "y = Resize (x, \"\", \"\", n)", "y = Range (zero, big, one)");
  const Model model =
      model_of(text("g (float[1,1] x) => (y) <int64[2] n = {{4000000, 4000000}}, int64 zero = {{0}}, int64 one = "
                    "{{1}}, int64 big = {{16000000000000}}> {{ {} }}",
                    body));
  for (const PlanKind plan : {PlanKind::kPlain, PlanKind::kFast})
    CHECK_THROWS_WITH(run(Session(model, {.plan = plan}), {floats("[[1]]")}), ContainsSubstring("limit"));
}

TEST_CASE("Folding has a budget for the whole model", "[runtime]") {
  std::string source = "g () => (y) <int64[1] n = {16000000}> { t0 = ConstantOfShape <value = bool[1] {1}> (n)";
  for (int i = 0; i < 20; ++i) source += text(" t{} = Not (t{})", i + 1, i);
  CHECK(!fast_operators(model_of(source + " y = Identity (t20) }")).empty());
}

TEST_CASE("Nodes that would reach past a kernel's checks are refused", "[runtime]") {
  const auto [body, cause] = GENERATE(table<std::string, std::string>({
      {"y = rushlight.Linear (x)", "not supported"},
      {"y = Max (x, \"\")", "cannot be omitted"},
      {"y = com.microsoft.Gelu (x, x)", "input 1 is not supported"},
      {"y = com.microsoft.QLinearConcat <axis = 0> (x, x)", "required"},
      {"y, k, v = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 9223372036854775807> (x)",
       "kv_num_heads"},
      {"y = Relu <g = s () => (z) { z = Neg (x) }> (x)", "cannot be a graph"},
      {"y = LSTM <hidden_size = 9223372036854775807> (x, x, x)", "hidden_size"},
      {"w = Unsqueeze (box, zero)  y = LSTM <hidden_size = 4611686018427387904> (x, w, w)", "hidden_size"},
      {"e = Slice (x, zero, zero)  y = Reshape <allowzero = 1> (e, vast)", "limit"},
      {"r = Unsqueeze (x, zero)  y = RoiAlign <sampling_ratio = 4611686018427387904> (r, box, zero)", "too many"},
      {"i = Cast <to = 7> (x)  y = MaxUnpool <kernel_shape = [1]> (x, i, lowest)", "negative"},
      {"y = MelWeightMatrix (most, most, most, zero, zero)", "too many"},
      {"e = Slice (x, zero, zero)  r = Reshape <allowzero = 1> (e, long)  y = SplitToSequence (r)", "limit"},
      {"s = Concat <axis = 0> (vast, vast)  p = Max (s, four)  y = Reshape (x, p)", "too many"},
      {"y = ReverseSequence <time_axis = 9223372036854775807> (x, zero)", "must be 0 and 1"},
      {"b = Max (lowest, four)  y = Col2Im (x, lowest, b)", "negative"},
      {"y = TfIdfVectorizer <mode = \"TF\", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts "
       "= [0],"
       " pool_int64s = [1], ngram_indexes = [9223372036854775807]> (zero)",
       "limit"},
  }));
  const Model model =
      model_of(text("g (float[1,1,1] x) => (y) <int64[1] zero = {{0}}, int64[2] vast = {{1099511627776, 0}}, "
                    "int64 four = {{4}}, int64 most = {{9223372036854775807}}, int64[2] long = {{2000000000, 0}}, "
                    "int64[3] lowest = {{1, 1, -9223372036854775808}}, float[1,4] box = {{0,0,1,1}}> {{ {} }}",
                    body));
  for (const PlanKind plan : {PlanKind::kPlain, PlanKind::kFast})
    CHECK_THROWS_WITH(run(Session(model, {.plan = plan}), {at::ones({1, 1, 1})}), ContainsSubstring(cause));
  CHECK_THROWS_WITH(Session(model_of("g (float[1,1,1] x) => (y) <float[9,1,1] w = {1,1,1,1,1,1,1,1,1}> { y = Conv "
                                     "<bias = float[1] {1}> (x, w) }")),
                    ContainsSubstring("has no attribute 'bias'"));
}

TEST_CASE("No complex numbers have a minimum, even none", "[runtime]") {
  const Session session(model_of("g (x) => (y) { y = ReduceMin (x) }"));
  CHECK_THROWS_WITH(run(session, {at::zeros({0}, at::kComplexDouble)}), ContainsSubstring("no order"));
}

TEST_CASE("A rewrite does not trust a group count", "[runtime]") {
  const Model model = model_of(R"(g (float[1,1,1] x) => (y) <float[1,4,1] w = {1,1,1,1}, float[1] p = {1}> {
    c = ConvTranspose <group = 9223372036854775807> (x, w)  y = BatchNormalization (c, p, p, p, p) })");
  CHECK_THROWS_AS(run(Session(model), {at::ones({1, 1, 1})}), Error);
}

TEST_CASE("An embedding table can stay in its file, at any alignment", "[runtime]") {
  const TemporaryFolder folder;
  const Tensor table = at::randn({1100000, 1}).view({GENERATE(1100, 11000), -1});
  Model model =
      model_of("g (int64[N] i) => (y, z) <int64 k = {5}> { y = Gather (table, i)  r = Gather (table, k)  z = Neg (r) }",
               21, {{"table", table}});
  model.producer_name = GENERATE("a", "ab");
  model.save(folder / "m.onnx");
  check_equal(run(Session(Model::load(folder / "m.onnx", {.map_tables = true})), {ints("[7, -1]")}),
              {at::stack({table[7], table[-1]}), -table[5]});
  const Session copied(folder / "m.onnx");
  fs::resize_file(folder / "m.onnx", 0);
  check_equal(run(copied, {ints("[7]")}), {table.narrow(0, 7, 1), -table[5]});
}

Model busy_model() {
  at::manual_seed(1);
  return model_of(R"(g (float[N,48] x, int64[1] pick) => (y) <int64[1] rest = {-1}, int64 n = {3}> {
    p = MatMul (x, w)  r = Loop (n, "", p) <body = b (int64 i, bool c, v) => (c, u) { u = Tanh (v) }>
    m = Shape <end = 1> (r)  s = Concat <axis = 0> (rest, m)  t = Reshape (r, s)  y = Gather (t, pick) })",
                  23, {{"w", at::randn({48, 48})}});
}

TEST_CASE("Eight threads with their own shapes get the serial results, between failed runs", "[runtime]") {
  constexpr int64_t kShapes = 90;  // More than the cache of shapes holds.
  const Session session(busy_model(), {.threads = 1});
  Values inputs;
  Values serial;
  for (int64_t rows = 1; rows <= kShapes; ++rows)
    serial.push_back(run(session, {inputs.emplace_back(at::randn({rows, 48})), ints("[2]")})[0]);
  std::atomic<int> right = 0;
  std::atomic<int> refused = 0;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (size_t i = 0; i < 1250; ++i) {
        const size_t which = (i * 7 + 11 * thread) % kShapes;
        right += run(session, {inputs[which], int_tensor({2})})[0].tensor().equal(serial[which].tensor()) ? 1 : 0;
        try {
          if (i % 50 == 0) run(session, {inputs[which], int_tensor({48})});
        } catch (const Error&) {
          ++refused;
        }
      }
    });
  }
  threads.clear();
  CHECK(right == 10'000);
  CHECK(refused == 200);
}

// In kilobytes, as the kernel counts it.
int64_t resident_memory() {
  malloc_trim(0);
  const std::string status = read_file("/proc/self/status");
  return std::stoll(status.substr(status.find("RssAnon:") + 8));
}

TEST_CASE("Memory is flat over many runs and many loads", "[memory]") {
  const std::string bytes = busy_model().to_bytes();
  const Session session(Model::from_bytes(bytes));
  const auto growth = [](int count, const std::function<void(int)>& action) {
    for (int i = 0; i < count / 10; ++i) action(i);
    const int64_t before = resident_memory();
    for (int i = 0; i < count; ++i) action(i);
    return resident_memory() - before;
  };
  const Tensor x = at::randn({20, 48});
  CHECK(growth(100'000, [&](int i) { run(session, {x.narrow(0, 0, 1 + i % 20), int_tensor({2})}); }) < 500);
  CHECK(growth(1'000, [&](int) { run(Session(Model::from_bytes(bytes)), {x, int_tensor({2})}); }) < 500);
}

}  // namespace
}  // namespace rushlight::test
