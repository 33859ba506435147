// The files that a command reads, and must not lose.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "cli/arguments.h"

namespace rushlight::cli {

namespace fs = std::filesystem;

// The file is opened and stamped before it is loaded, and then followed whatever becomes of its name.
MappedModel::MappedModel(const fs::path& path) : descriptor_(open(path.c_str(), O_PATH | O_CLOEXEC)), path_(path) {
  fstat(descriptor_, &before_);
  model = Model::load(path, {.map_tables = true});
  files = model.files;
}

MappedModel::~MappedModel() { close(descriptor_); }

void MappedModel::require_unchanged() const {
  struct stat now{};
  if (fstat(descriptor_, &now) != 0 || !S_ISREG(now.st_mode)) return;  // What comes through a pipe is copied.
  const auto differ = [](const timespec& a, const timespec& b) {
    return a.tv_sec != b.tv_sec || a.tv_nsec != b.tv_nsec;
  };
  // A writer can put the time of modification back, but not that of the last change. Removing or replacing the
  // file moves that too, and does no harm.
  const bool is_written = now.st_size != before_.st_size || differ(now.st_mtim, before_.st_mtim) ||
                          (differ(now.st_ctim, before_.st_ctim) && now.st_nlink == before_.st_nlink);
  require(!is_written, "'{}' changed while it was in use", path_.string());
}

void refuse_to_overwrite(const Paths& read, const Paths& written) {
  for (const fs::path& destination : written) {
    std::error_code ignored;
    const auto is_same = [&](const fs::path& source) { return fs::equivalent(source, destination, ignored); };
    require(std::ranges::none_of(read, is_same), "'{}' is an input, and will not be overwritten", destination.string());
  }
}

}  // namespace rushlight::cli
