// ONNX's own test suite.
#include <catch2/generators/catch_generators.hpp>
#include <nlohmann/json.hpp>
#include <regex>

#include "rushlight/files.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// docs/operators.md says why a correct runtime need not match these. Other tests check what they should give.
const std::regex kMayDiffer(
    "test_bernoulli(_double|_seed)?(_expanded)?"
    "|test_training_dropout(_default)?(_mask)?"
    "|test_dft_inverse(_opset19)?"
    "|test_attention_4d_causal_fp16_expanded"
    "|test_logsoftmax_small_log_probability_.*_expanded(_ver18)?"
    "|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True");

TEST_CASE("The official cases pass", "[conformance]") {
  const PlanKind plan = GENERATE(PlanKind::kPlain, PlanKind::kFast);
  const at::Device device = GENERATE(at::Device(at::kCPU), test_device());
  size_t count = 0;
  for (const char* suite : {"node", "simple"}) {
    for (const fs::path& folder : find_cases(conformance_folder() / suite)) {
      const std::string name = folder.filename().string();
      const CaseResult result = run_case(folder, {.plan = plan, .device = device});
      CAPTURE(plan, device, name, result.message);
      CHECK((result.status == CaseResult::Status::kPass ||
             (result.status == CaseResult::Status::kFail && std::regex_match(name, kMayDiffer))));
      ++count;
    }
  }
  CHECK(count == 2251);
}

TEST_CASE("The light models pass", "[conformance]") {
  const PlanKind plan = GENERATE(PlanKind::kPlain, PlanKind::kFast);
  const std::string name = GENERATE("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50",
                                    "shufflenet", "squeezenet", "vgg19", "zfnet512");
  CAPTURE(plan, name);
  const fs::path stem = conformance_folder() / "light" / ("light_" + name);
  const auto limits = nlohmann::json::parse(read_file(conformance_folder() / "real" / ("test_" + name) / "data.json"));
  const Session session(fs::path(stem) += ".onnx", {.plan = plan});
  constexpr int64_t kSize = int64_t{3} * 224 * 224;
  const Tensor x = (at::arange(kSize, at::kDouble) / kSize).to(at::kFloat).view({1, 3, 224, 224});
  check_equal(run(session, {x}), {load_proto_value(fs::path(stem) += "_output_0.pb").value},
              {limits["rtol"].get<double>(), limits["atol"].get<double>()});
}

}  // namespace
}  // namespace rushlight::test
