#include "runtime/onnx/open_file.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <system_error>

#include "rushlight/files.h"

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

std::string OpenFile::start() const {
  std::string bytes(std::min<uint64_t>(size_, kSniffedBytes), '\0');
  blob(0, bytes.size()).read(bytes);
  return bytes;
}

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
  const auto map = [file = shared_from_this(), offset, size](at::IntArrayRef shape, at::ScalarType dtype) {
    const size_t lead = offset % static_cast<uint64_t>(getpagesize());
    void* pages =
        mmap(nullptr, lead + size, PROT_READ, MAP_PRIVATE, file->descriptor_, static_cast<off_t>(offset - lead));
    require(pages != MAP_FAILED, "cannot map '{}': {}", file->path_.string(), std::generic_category().message(errno));
    madvise(pages, lead + size, MADV_RANDOM);
    return at::from_blob(static_cast<char*>(pages) + lead, shape, [=](void*) { munmap(pages, lead + size); }, dtype);
  };
  return {size, read, map};
}

Blob external_data(const onnx::TensorProto& proto, uint64_t size, const DataSource& source) {
  std::string location;
  uint64_t offset = 0;
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_size(entry);
    if (entry.key() == "length" && parse_size(entry) != 0) size = parse_size(entry);
  }
  require(location.find('\0') == std::string::npos, "the name of its external data holds a NUL");
  if (!source.folder) fail("its data is in the file '{}', but no folder was given for it", location);
  const fs::path folder = fs::weakly_canonical(*source.folder);
  const fs::path file = fs::weakly_canonical(folder / location);
  // In a download cache, the model and its data are both links into one folder of blobs.
  const bool is_cached = source.resolved && is_inside((folder / location).lexically_normal(), folder) &&
                         file.parent_path() == source.resolved->parent_path();
  require(is_inside(file, folder) || is_cached, "its external data '{}' is outside the model's folder", location);
  require(fs::is_regular_file(file), "its external data file '{}' is missing", (*source.folder / location).string());
  const auto data = std::make_shared<OpenFile>(file);
  const std::string start = data->start();
  if (start.starts_with("version ") && mistaken_kind(start)) fail("'{}' is {}", location, *mistaken_kind(start));
  const std::scoped_lock lock(source.opened->mutex);
  source.opened->files.insert(file);
  return {size, data->blob(offset, size).read};
}

}  // namespace rushlight
