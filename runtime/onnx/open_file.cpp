#include "runtime/onnx/open_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <system_error>

namespace rushlight {

namespace fs = std::filesystem;

namespace {

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

uint64_t parse_size(const onnx::StringStringEntryProto& entry) {
  uint64_t number = 0;
  const char* end = entry.value().data() + entry.value().size();
  const auto parsed = std::from_chars(entry.value().data(), end, number);
  require(parsed.ec == std::errc{} && parsed.ptr == end, "external data has the {} '{}'", entry.key(), entry.value());
  return number;
}

}  // namespace

OpenFile::OpenFile(const fs::path& path) : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail("cannot read '{}': {}", path.string(), std::generic_category().message(errno));
  size_ = static_cast<uint64_t>(lseek(descriptor_, 0, SEEK_END));
  lseek(descriptor_, 0, SEEK_SET);
}

OpenFile::~OpenFile() { close(descriptor_); }

Blob OpenFile::blob(uint64_t offset, uint64_t size) const {
  require(offset <= size_ && size <= size_ - offset,
          "'{}' is too short: it has {} bytes, and {} are wanted from byte {}", path_.string(), size_, size, offset);
  const auto read = [file = shared_from_this(), offset](std::span<char> destination) {
    for (size_t done = 0; done < destination.size();) {
      const ssize_t count =
          pread(file->descriptor_, &destination[done], destination.size() - done, static_cast<off_t>(offset + done));
      if (count < 0 && errno == EINTR) continue;
      require(count > 0, "cannot read all of '{}'", file->path_.string());
      done += static_cast<size_t>(count);
    }
  };
  return {size, read};
}

Blob external_data(const onnx::TensorProto& proto, uint64_t size, const DataSource& source) {
  std::string location;
  uint64_t offset = 0;
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_size(entry);
    if (entry.key() == "length" && parse_size(entry) != 0) size = parse_size(entry);
  }
  if (!source.folder) fail("its data is in the file '{}', but no folder was given for it", location);
  const fs::path folder = fs::weakly_canonical(*source.folder);
  const fs::path file = fs::weakly_canonical(folder / location);
  // In a download cache, the model and its data are both links into one folder of blobs.
  const bool is_cached = source.resolved && is_inside((folder / location).lexically_normal(), folder) &&
                         file.parent_path() == source.resolved->parent_path();
  require(is_inside(file, folder) || is_cached, "its external data '{}' is outside the model's folder", location);
  require(fs::is_regular_file(file), "its external data file '{}' is missing", (*source.folder / location).string());
  return std::make_shared<OpenFile>(file)->blob(offset, size);
}

}  // namespace rushlight
