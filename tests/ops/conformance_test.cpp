// ONNX's own test suite.
#include <catch2/generators/catch_generators.hpp>
#include <nlohmann/json.hpp>
#include <set>

#include "rushlight/files.h"
#include "tests/simulated_device.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

// docs/operators.md says why a correct runtime need not match these. Other tests check what they should give.
const std::set<std::string> kMayDiffer{"test_bernoulli",
                                       "test_bernoulli_double",
                                       "test_bernoulli_double_expanded",
                                       "test_bernoulli_expanded",
                                       "test_bernoulli_seed",
                                       "test_bernoulli_seed_expanded",
                                       "test_training_dropout",
                                       "test_training_dropout_default",
                                       "test_training_dropout_default_mask",
                                       "test_training_dropout_mask",
                                       "test_dft_inverse",
                                       "test_dft_inverse_opset19",
                                       "test_resize_downsample_scales_cubic_align_corners",
                                       "test_resize_downsample_scales_linear_align_corners"};

TEST_CASE("The official cases pass", "[conformance]") {
  const PlanKind plan = GENERATE(PlanKind::kPlain, PlanKind::kFast);
  const at::Device device = GENERATE(at::Device(at::kCPU), test_device());
  size_t count = 0;
  for (const char* suite : {"node", "simple", "pytorch-converted", "pytorch-operator"}) {
    for (const fs::path& folder : find_cases(conformance_folder() / suite)) {
      const std::string name = folder.filename().string();
      const CaseResult result = run_case(folder, {.plan = plan, .device = device});
      CAPTURE(plan, device, name, result.message);
      CHECK((result.status == CaseResult::Status::kPass ||
             (result.status == CaseResult::Status::kFail && kMayDiffer.contains(name))));
      ++count;
    }
  }
  CHECK(count == 1905);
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
