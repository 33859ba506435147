// NumPy's .npz format: a zip archive of .npy files.
#include <zip.h>

#include <array>
#include <deque>
#include <fstream>
#include <set>

#include "rushlight/files.h"
#include "rushlight/memory.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
constexpr std::string_view kSuffix = ".npy";

Archive open_archive(const std::filesystem::path& path, int flags) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), flags, &code), zip_discard);
  if (archive) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string cause = zip_error_strerror(&error);
  zip_error_fini(&error);
  fail("{}", cause);
}

Archive open_to_read(const std::filesystem::path& path) {
  std::error_code ignored;
  require(!std::filesystem::is_other(path, ignored), "a .npz archive cannot be read from a pipe or a device");
  if (std::ifstream file(path, std::ios::binary); file) {
    std::string start(kSniffedBytes, '\0');
    start.resize(static_cast<size_t>(file.read(start.data(), std::ssize(start)).gcount()));
    if (const auto kind = mistaken_kind(start); kind && !start.starts_with("PK") && !file.bad())
      fail("not a .npz archive: the file is {}", *kind);
  }
  return open_archive(path, ZIP_RDONLY);
}

std::string read_member(zip_t* archive, zip_uint64_t index) {
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, index, 0), zip_fclose);
  zip_stat_t stated;
  require(file != nullptr && zip_stat_index(archive, index, 0, &stated) == 0, "{}", zip_strerror(archive));
  // Deflate expands by at most 1032 times, so a larger size is a false one.
  require(stated.size <= allocation_limit() && stated.size / 1032 <= stated.comp_size, "it claims a size of {} bytes",
          stated.size);
  std::string content;
  content.reserve(std::min<size_t>(stated.size, size_t{1} << 28));
  std::array<char, 1 << 16> buffer{};
  while (const zip_int64_t count = zip_fread(file.get(), buffer.data(), buffer.size())) {
    require(count > 0, "{}", zip_file_strerror(file.get()));
    content.append(buffer.data(), static_cast<size_t>(count));
    require(content.size() <= stated.size, "it is longer than the archive says");
  }
  return content;
}

// libzip writes a draft and renames it when the archive is closed.
void write_archive(const std::filesystem::path& path, const std::vector<Constant>& values) {
  Archive archive = open_archive(path, ZIP_CREATE | ZIP_TRUNCATE);
  std::deque<std::string> contents;
  std::set<std::string> written;
  for (const Constant& value : values) {
    if (!written.insert(value.name).second) continue;
    const std::string& content = contents.emplace_back(
        in_context([&] { return text("'{}'", value.name); }, [&] { return to_npy(value.value); }));
    zip_source_t* source = zip_source_buffer(archive.get(), content.data(), content.size(), 0);
    const zip_int64_t index =
        zip_file_add(archive.get(), (value.name + std::string(kSuffix)).c_str(), source, ZIP_FL_ENC_GUESS);
    if (index < 0) zip_source_free(source);
    require(index >= 0, "{}", zip_strerror(archive.get()));
    zip_set_file_compression(archive.get(), static_cast<zip_uint64_t>(index), ZIP_CM_STORE, 0);
  }
  if (zip_close(archive.get()) != 0) fail("{}", zip_strerror(archive.get()));
  std::ignore = archive.release();  // Closing has freed it.
}

}  // namespace

struct NpzReader::State {
  std::string where;
  Archive archive{nullptr, zip_discard};
  Names names;
};

NpzReader::NpzReader(const std::filesystem::path& path) {
  auto state = std::make_shared<State>(text("cannot read '{}'", path.string()));
  state->archive = in_context([&] { return state->where; }, [&] { return open_to_read(path); });
  for (zip_uint64_t i = 0; std::cmp_less(i, zip_get_num_entries(state->archive.get(), 0)); ++i) {
    const char* member = zip_get_name(state->archive.get(), i, 0);
    require(member != nullptr, "{}: {}", state->where, zip_strerror(state->archive.get()));
    std::string& name = state->names.emplace_back(member);
    require(!name.ends_with("/data.pkl"), "{}: it is a PyTorch checkpoint; numpy.savez writes .npz", state->where);
    if (name.ends_with(kSuffix)) name.resize(name.size() - kSuffix.size());
  }
  state_ = std::move(state);
}

const Names& NpzReader::names() const { return state_->names; }

Value NpzReader::read(size_t index) const {
  return in_context([&] { return text("{}: '{}'", state_->where, names().at(index)); },
                    [&] { return parse_npy(read_member(state_->archive.get(), index)); });
}

Feeds load_npz(const std::filesystem::path& path) {
  const NpzReader reader(path);
  Feeds values;
  for (size_t i = 0; i < reader.names().size(); ++i) values[reader.names()[i]] = reader.read(i);
  return values;
}

void save_npz(const std::filesystem::path& path, const std::vector<Constant>& values) {
  in_context([&] { return text("cannot write '{}'", path.string()); }, [&] { write_archive(path, values); });
}

}  // namespace rushlight
