// A run does not depend on what the host program has set, and leaves that as it was.
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <omp.h>

#include <catch2/generators/catch_generators.hpp>

#include "runtime/exec/container.h"
#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "tests/support.h"

extern "C" [[gnu::weak]] int MKL_Get_Max_Threads();

namespace rushlight::test {
namespace {

TEST_CASE("The default dtype changes no official case", "[runtime]") {
  const PlanKind plan = GENERATE(PlanKind::kPlain, PlanKind::kFast);
  const auto restore = c10::make_scope_exit([] { c10::set_default_dtype(caffe2::TypeMeta::Make<float>()); });
  for (const fs::path& folder : find_cases(conformance_folder() / "node")) {
    if (folder.filename().string().starts_with("test_bernoulli")) continue;  // They have no seed.
    const auto under = [&](at::ScalarType dtype) {
      c10::set_default_dtype(at::scalarTypeToTypeMeta(dtype));
      const Session session(folder / "model.onnx", {.plan = plan});
      return session.run(load_input_folder(folder / "test_data_set_0", session));
    };
    CAPTURE(folder, plan);
    const Values expected = under(at::kFloat);
    check_equal(under(at::kDouble), expected, {0, 0});
    check_equal(under(at::kBFloat16), expected, {0, 0});
  }
}

TEST_CASE("Autocast and a lowered precision of products change nothing", "[runtime]") {
  const Values inputs{at::randn({1, 64, 256}), at::randn({64, 64, 256})};
  const std::string op =
      GENERATE("Conv", R"(Einsum <equation = "aij,bkj->bik">)", "com.microsoft.FusedMatMul <transB = 1>");
  const Session session(node_model(op, op.starts_with("com") ? 1 : 21, inputs), {.plan = PlanKind::kPlain});
  const Values expected = run(session, inputs);
  const auto lower = [](bool is_on) {
    at::autocast::set_autocast_enabled(at::kCPU, is_on);
    for (const auto kind : {at::Float32Op::MATMUL, at::Float32Op::CONV})
      at::globalContext().setFloat32Precision(at::Float32Backend::MKLDNN, kind,
                                              is_on ? at::Float32Precision::BF16 : at::Float32Precision::NONE);
  };
  lower(true);
  const Values actual = run(session, inputs);
  CHECK(at::autocast::is_autocast_enabled(at::kCPU));
  lower(false);
  check_equal(actual, expected, {1e-4, 1e-3});
}

TEST_CASE("A host that flushes subnormal numbers does not flush a run's", "[runtime]") {
  const Values inputs{at::full({100'000}, 1e-20)};
  const Session session(model_of("g (float[N] x) => (y) { y = Mul (x, x) }"));
  at::globalContext().setFlushDenormal(true);
  const Values squares = run(session, inputs);
  const auto hosts = at::full({1}, 1e-20).square().view(at::kInt).item<int>();
  at::globalContext().setFlushDenormal(false);
  CHECK(hosts == 0);
  check_equal(squares, {inputs[0].tensor().square()}, {0, 0});
}

TEST_CASE("The number of threads binds OpenMP and MKL for the time of a run", "[runtime]") {
  const auto counts = [] {
    return int_tensor({omp_get_max_threads(), MKL_Get_Max_Threads ? MKL_Get_Max_Threads() : omp_get_max_threads(),
                       omp_get_dynamic()});
  };
  Registry registry = standard_registry();
  registry.add("local:Threads", 1, counts);
  const int before = at::get_num_threads();
  at::set_num_threads(2);
  omp_set_dynamic(1);
  const Tensor hosts = counts();
  check_equal(run(Session(model_of("g () => (y) { y = local.Threads () }"), {.threads = 1, .registry = &registry}), {}),
              {ints("[1,1,0]")});
  check_equal({counts()}, {hosts});
  omp_set_dynamic(0);
  at::set_num_threads(before);
}

TEST_CASE("A container's limits are the tightest of its groups'", "[runtime]") {
  const auto limits_with = [](const std::map<std::string, std::string>& files) {
    const TemporaryFolder root;
    for (const auto& [name, content] : files) {
      const fs::path path = root / (name == "groups" ? "proc/self/cgroup" : "sys/fs/cgroup/" + name);
      fs::create_directories(path.parent_path());
      write_file(path, content);
    }
    const ContainerLimits limits = container_limits(root.path());
    return std::pair(limits.cores.value_or(0), limits.memory_bytes.value_or(0));
  };
  using Limits = std::pair<double, size_t>;
  CHECK(limits_with({}) == Limits{0, 0});
  CHECK(limits_with({{"groups", "0::/\n"}, {"cpu.max", "max 100000\n"}, {"memory.max", "max\n"}}) == Limits{0, 0});
  CHECK(limits_with({{"groups", "0::/pod/app\n"},
                     {"pod/cpu.max", "150000 100000\n"},
                     {"pod/app/cpu.max", "400000 100000\n"},
                     {"pod/memory.max", "9000\n"},
                     {"pod/app/memory.max", "5000\n"}}) == Limits{1.5, 5000});
  CHECK(limits_with({{"groups", "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n"},
                     {"memory/memory.limit_in_bytes", "7000\n"},
                     {"cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                     {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}) == Limits{0.5, 7000});
  CHECK(
      limits_with({{"groups", "4:cpu:/\n"}, {"cpu/cpu.cfs_quota_us", "-1\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}) ==
      Limits{0, 0});
}

TEST_CASE("A small result holds no more memory than it needs", "[runtime]") {
  const Session session(
      model_of("g (float[1,512,768] x) => (y) <int64 i = {0}> { t = Tanh (x)  y = Gather <axis = 1> (t, i) }"),
      {.plan = GENERATE(PlanKind::kPlain, PlanKind::kFast)});
  CHECK(run(session, {at::zeros({1, 512, 768})})[0].tensor().storage().nbytes() == 768 * sizeof(float));
}

TEST_CASE("Inputs are taken as callers give them", "[runtime]") {
  const Tensor truths = of("uint8", "[0,255,2]").tensor().view(at::kBool);
  const Model masked =
      model_of("g (bool[3] m, float s) => (y, n) { c = Cast <to = 1> (m)  y = Mul (c, s)  n = Not (m) }");
  for (const PlanKind plan : {PlanKind::kPlain, PlanKind::kFast})
    check_equal(run(Session(masked, {.plan = plan}), {truths, floats("[3]")}),
                {floats("[0,3,3]"), of("bool", "[true,false,false]")});
  CHECK_THROWS_WITH(run(Session(masked), {truths, floats("[3,3]")}), ContainsSubstring("declares float[]"));
  CHECK_THROWS_WITH(convert_exactly(of("double", "[1,1e39]").tensor(), ElementType::kFloat),
                    "1e+39 is beyond the range of float");
  CHECK_THROWS_WITH(of("float16", "70000"), ContainsSubstring("beyond the range of float16"));
  CHECK_THROWS_WITH(of("float6e2m3", "[7.5,-8]"), ContainsSubstring("-8 is beyond the range of float6e2m3"));
  CHECK(convert_exactly(at::full({}, HUGE_VAL, at::kDouble), ElementType::kFloat).isinf().item<bool>());
}

}  // namespace
}  // namespace rushlight::test
