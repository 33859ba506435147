#include <array>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/cases.h"
#include "support/text.h"

namespace rushlight::cli {

ExitStatus test_command(const Arguments& arguments) {
  static constexpr std::array kStatusNames{"pass", "fail", "error"};
  std::vector<std::filesystem::path> folders;
  for (const auto& root : arguments.folders) {
    const auto found = find_cases(root);
    require(!found.empty(), "there is no case (a folder with model.onnx) at or below '{}'", root.string());
    folders.insert(folders.end(), found.begin(), found.end());
  }

  Json cases = Json::array();
  size_t passed = 0;
  {
    Progress progress("testing");
    for (const auto& folder : folders) {
      const std::string name =
          (std::filesystem::absolute(folder) / "").lexically_normal().parent_path().filename().string();
      log_detail(name);
      const CaseResult result = run_case(folder, arguments.session, {.stop = arguments.stop});
      require(!arguments.stop.stop_requested(), "in case {}", name);
      const char* status = kStatusNames[static_cast<size_t>(result.status)];
      cases.push_back({{"name", name}, {"status", status}, {"message", result.message}});
      if (result.status == CaseResult::Status::kPass) {
        ++passed;
      } else if (!arguments.json) {
        progress.print_line(text("{} {}: {}", status, name, result.message));
      }
      progress.set_fraction(static_cast<double>(cases.size()) / static_cast<double>(folders.size()));
    }
  }
  const size_t failed = folders.size() - passed;
  if (arguments.json) {
    print_json({{"passed", passed}, {"failed", failed}, {"cases", cases}});
  } else {
    print_line(text("{} passed, {} failed", passed, failed));
  }
  return failed == 0 ? kDone : kDiffers;
}

}  // namespace rushlight::cli
