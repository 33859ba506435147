#include "rushlight/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "rushlight/memory.h"
#include "support/text.h"

namespace rushlight {

namespace fs = std::filesystem;

namespace {

constexpr size_t kLongestStream = size_t{2} << 30;

std::string last_system_error() { return std::generic_category().message(errno); }

// Some file systems report a full disk only now.
void flush_to_disk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  const bool flushed = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
  const std::string cause = last_system_error();
  close(descriptor);
  require(flushed, "{}", cause);
}

}  // namespace

std::string read_file(const fs::path& path) {
  std::error_code ignored;
  require(!fs::is_directory(path, ignored), "'{}' is a folder, not a file", path.string());
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read '{}': {}", path.string(), last_system_error());
  // A device may never end.
  const size_t limit = fs::is_regular_file(path, ignored) ? allocation_limit() : kLongestStream;
  std::string content;
  std::array<char, 1 << 16> buffer{};
  while (file.read(buffer.data(), buffer.size()).gcount() > 0) {
    require(content.size() < limit, "'{}' has more than {} bytes", path.string(), limit);
    content.append(buffer.data(), static_cast<size_t>(file.gcount()));
  }
  if (file.bad()) fail("cannot read '{}': {}", path.string(), last_system_error());
  return content;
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
    flush_to_disk(draft);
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
