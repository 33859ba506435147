// The files that a command reads, and must not lose.
#include <algorithm>

#include "cli/arguments.h"

namespace rushlight::cli {

namespace fs = std::filesystem;

MappedModel::MappedModel(const fs::path& path) : model(Model::load(path, {.map_tables = true})), files(model.files) {
  if (!files.empty()) written_ = fs::last_write_time(files[0]);
}

void MappedModel::require_unchanged() const {
  std::error_code is_gone;  // A mapping outlives the file's name.
  const bool has_changed = !files.empty() && fs::last_write_time(files[0], is_gone) != written_ && !is_gone;
  if (has_changed) fail("'{}' changed while it was in use", files[0].string());
}

void refuse_to_overwrite(const Paths& read, const Paths& written) {
  for (const fs::path& destination : written) {
    std::error_code ignored;
    const auto is_same = [&](const fs::path& source) { return fs::equivalent(source, destination, ignored); };
    require(std::ranges::none_of(read, is_same), "'{}' is an input, and will not be overwritten", destination.string());
  }
}

}  // namespace rushlight::cli
