#include "runtime/onnx/open_file.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <system_error>

#include "rushlight/files.h"
#include "rushlight/memory.h"
#include "support/text.h"

namespace rushlight {

namespace fs = std::filesystem;

namespace {

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

// In the Hugging Face cache, <cache>/models--a--b/snapshots/<commit>/ holds links to the blobs of that repository,
// which may be links to those of the whole cache. Neither folder of blobs may itself be a link to elsewhere.
bool is_hub_blob(const fs::path& file, const fs::path& model_folder) {
  for (fs::path folder = model_folder; folder.has_relative_path(); folder = folder.parent_path()) {
    const fs::path repository = folder.parent_path();
    if (folder.filename() == "snapshots" && repository.filename().string().contains("--"))
      return is_inside(file, repository / "blobs") || is_inside(file, repository.parent_path() / "blobs");
  }
  return false;
}

uint64_t parse_size(const onnx::StringStringEntryProto& entry) {
  uint64_t number = 0;
  const char* end = entry.value().data() + entry.value().size();
  const auto parsed = std::from_chars(entry.value().data(), end, number);
  require(parsed.ec == std::errc{} && parsed.ptr == end, "external data has the {} '{}'", entry.key(), entry.value());
  return number;
}

// What owns the elements of a tensor that is left in its file.
class Mapping {
 public:
  Mapping(std::shared_ptr<const OpenFile> file, uint64_t offset, uint64_t size)
      : file_(std::move(file)),
        offset_(offset),
        lead_(offset % static_cast<uint64_t>(getpagesize())),
        length_(lead_ + size),
        pages_(
            mmap(nullptr, length_, PROT_READ, MAP_PRIVATE, file_->descriptor(), static_cast<off_t>(offset - lead_))) {
    require(pages_ != MAP_FAILED, "cannot map the file: {}", std::generic_category().message(errno));
    madvise(pages_, length_, MADV_RANDOM);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(pages_, length_); }

  static void destroy(void* mapping) { delete static_cast<Mapping*>(mapping); }
  void* data() const { return static_cast<char*>(pages_) + lead_; }
  void read(uint64_t first, std::span<char> destination) const { file_->read(offset_ + first, destination); }

 private:
  std::shared_ptr<const OpenFile> file_;
  uint64_t offset_;
  uint64_t lead_;
  uint64_t length_;
  void* pages_;
};

}  // namespace

OpenFile::OpenFile(const fs::path& path) : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail("cannot read '{}': {}", path.string(), std::generic_category().message(errno));
  size_ = static_cast<uint64_t>(lseek(descriptor_, 0, SEEK_END));
  lseek(descriptor_, 0, SEEK_SET);
}

OpenFile::~OpenFile() { close(descriptor_); }

std::string OpenFile::start() const {
  std::string bytes(std::min<uint64_t>(size_, kSniffedBytes), '\0');
  read(0, bytes);
  return bytes;
}

void OpenFile::read(uint64_t offset, std::span<char> destination) const {
  for (size_t done = 0; done < destination.size();) {
    const ssize_t count =
        pread(descriptor_, &destination[done], destination.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    require(count > 0, "cannot read all of '{}'", path_.string());
    done += static_cast<size_t>(count);
  }
}

Blob OpenFile::blob(uint64_t offset, uint64_t size) const {
  require(offset <= size_ && size <= size_ - offset,
          "'{}' is too short: it has {} bytes, and {} are wanted from byte {}", path_.string(), size_, size, offset);
  const auto copy = [file = shared_from_this(), offset](std::span<char> destination) {
    file->read(offset, destination);
  };
  const auto map = [file = shared_from_this(), offset, size](at::IntArrayRef shape, at::ScalarType dtype) {
    auto mapping = std::make_unique<Mapping>(file, offset, size);
    void* data = mapping->data();
    return at::for_blob(data, shape).context(mapping.release(), Mapping::destroy).options(dtype).make_tensor();
  };
  return {size, copy, map};
}

Tensor read_rows_from_file(const Tensor& table, const Tensor& indices) {
  constexpr size_t kWorthASystemCall = 2048;
  const auto* mapping = table.storage().data_ptr().cast_context<Mapping>(Mapping::destroy);
  if (!mapping || !indices.is_cpu() || !table.is_contiguous() || table.nbytes() != table.storage().nbytes()) return {};
  const size_t row_size = table.nbytes() / static_cast<size_t>(table.size(0));
  if (row_size < kWorthASystemCall) return {};
  Tensor rows = allocate({indices.numel(), table.numel() / table.size(0)}, table.scalar_type());
  at::parallel_for(0, indices.numel(), 32, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      mapping->read(static_cast<size_t>(indices.const_data_ptr<int64_t>()[i]) * row_size,
                    {static_cast<char*>(rows.data_ptr()) + static_cast<size_t>(i) * row_size, row_size});
    }
  });
  return rows;
}

Blob external_data(const onnx::TensorProto& proto, uint64_t size, const DataSource& source) {
  std::string location;
  uint64_t offset = 0;
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = parse_size(entry);
    if (entry.key() == "length" && parse_size(entry) != 0) size = parse_size(entry);
  }
  require(!location.contains('\0'), "the name of its external data holds a NUL");
  if (!source.folder) fail("its data is in the file '{}', but no folder was given for it", location);
  const fs::path folder = fs::weakly_canonical(*source.folder);
  const fs::path file = fs::weakly_canonical(folder / location);
  // In other download caches, the model and its data are both links into one folder.
  const bool is_beside_model = source.resolved && file.parent_path() == source.resolved->parent_path();
  const bool is_cached =
      is_inside((folder / location).lexically_normal(), folder) && (is_beside_model || is_hub_blob(file, folder));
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
