#pragma once

#include <filesystem>
#include <memory>

#include "runtime/onnx/proto.h"

namespace rushlight {

/// A regular file that is open for reading at any offset.
class OpenFile : public std::enable_shared_from_this<OpenFile> {
 public:
  explicit OpenFile(const std::filesystem::path& path);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_; }
  /// Enough of the first bytes to tell what kind of file it is.
  std::string start() const;
  void read(uint64_t offset, std::span<char> destination) const;
  /// Throws if the range passes the end of the file.
  Blob blob(uint64_t offset, uint64_t size) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  uint64_t size_ = 0;
};

/// The bytes of a tensor that is stored outside the model. `size` is how many it needs.
Blob external_data(const onnx::TensorProto& proto, uint64_t size, const DataSource& source);

}  // namespace rushlight
