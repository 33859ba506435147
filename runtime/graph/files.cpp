#include "rushlight/files.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

namespace rushlight {

namespace fs = std::filesystem;

namespace {
std::string last_system_error() { return std::generic_category().message(errno); }
}  // namespace

std::string read_file(const fs::path& path) {
  std::error_code ignored;
  require(!fs::is_directory(path, ignored), "'{}' is a folder, not a file", path.string());
  const std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read '{}': {}", path.string(), last_system_error());
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

void write_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  static std::atomic<int> counter;
  std::error_code ignored;
  // A device or a pipe cannot be replaced, and a link should keep pointing at the file.
  const bool in_place = fs::is_other(path, ignored);
  const fs::path destination = fs::is_symlink(path, ignored) && !in_place ? fs::weakly_canonical(path) : path;
  const fs::path draft = in_place ? path : fs::path(text("{}.{}-{}.tmp", destination.string(), getpid(), counter++));
  try {
    std::ofstream file(draft, std::ios::binary);
    if (file) write(file);
    if (file) file.close();
    if (!file) fail("{}", last_system_error());
    if (in_place) return;
    if (fs::exists(destination)) fs::permissions(draft, fs::status(destination).permissions());
    fs::rename(draft, destination);
  } catch (const std::exception& error) {
    if (!in_place) fs::remove(draft, ignored);
    fail("cannot write '{}': {}", path.string(), cause_of(error));
  }
}

void write_file(const fs::path& path, std::string_view content) {
  write_file(path, [&](std::ostream& file) { file << content; });
}

}  // namespace rushlight
