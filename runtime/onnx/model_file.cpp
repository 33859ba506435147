// Loading and saving models.
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx/defs/parser.h>

#include <cstring>
#include <unordered_set>

#include "runtime/onnx/open_file.h"
#include "runtime/onnx/proto.h"
#include "rushlight/files.h"
#include "support/text.h"

namespace rushlight {
namespace {

namespace fs = std::filesystem;
namespace io = google::protobuf::io;
using Wire = google::protobuf::internal::WireFormatLite;
using BlobAt = std::function<Blob(uint64_t offset, uint64_t size)>;

constexpr uint64_t kProtobufLimit = INT32_MAX;
constexpr size_t kMappedFrom = size_t{4} << 20;
constexpr size_t kExternalFrom = 1024;
constexpr size_t kExternalAlignment = 4096;

void require_well_formed(bool condition) { require(condition, "not an ONNX model, or a truncated one"); }

// Parses the message at the stream's position, except that `take` is given the size of each field `number`.
void parse_except(io::CodedInputStream& in, int number, google::protobuf::MessageLite& proto,
                  const std::function<void(int)>& take) {
  std::string rest;
  {
    io::StringOutputStream stream(&rest);
    io::CodedOutputStream out(&stream);
    while (const uint32_t tag = in.ReadTag()) {
      if (tag != Wire::MakeTag(number, Wire::WIRETYPE_LENGTH_DELIMITED)) {
        require_well_formed(Wire::SkipField(&in, tag, &out));
        continue;
      }
      int size = 0;
      require_well_formed(in.ReadVarintSizeAsInt(&size) && size <= in.BytesUntilLimit());
      const auto outer = in.PushLimit(size);
      take(size);
      in.PopLimit(outer);
    }
  }
  require_well_formed(in.BytesUntilLimit() == 0 && proto.MergeFromString(rest));
}

// The initializers that only Gather reads. Other kernels might need them aligned, which data in a file is not.
std::unordered_set<std::string> embedding_tables(const onnx::GraphProto& graph) {
  std::unordered_set<std::string> tables;
  for (const auto& node : graph.node()) {
    if (node.op_type() == "Gather" && node.input_size() > 0) tables.insert(node.input(0));
  }
  for (const auto& node : graph.node()) {
    if (std::ranges::any_of(node.attribute(), &onnx::AttributeProto::has_g)) return {};
    const bool looks_up = node.op_type() == "Gather" && node.domain().empty();
    for (int i = looks_up ? 1 : 0; i < node.input_size(); ++i) tables.erase(node.input(i));
  }
  for (const auto& output : graph.output()) tables.erase(output.name());
  return tables;
}

void refuse_other_kinds(std::string_view start) {
  if (const auto kind = mistaken_kind(start)) fail("not an ONNX model: the file is {}", *kind);
}

// Protobuf would copy every weight into a string. This notes where each lies, to be read once into its tensor.
Model read_model(io::ZeroCopyInputStream& stream, uint64_t size, const BlobAt& blob_at, DataSource source,
                 const LoadOptions& options = {}) {
  require(size <= kProtobufLimit, "an ONNX file cannot exceed 2 GB; larger weights belong in external data");
  onnx::ModelProto model;
  io::CodedInputStream in(&stream);
  std::ignore = in.PushLimit(static_cast<int>(size));
  parse_except(in, onnx::ModelProto::kGraphFieldNumber, model, [&](int) {
    onnx::GraphProto& graph = *model.mutable_graph();
    parse_except(in, onnx::GraphProto::kInitializerFieldNumber, graph, [&](int) {
      onnx::TensorProto& tensor = *graph.add_initializer();
      parse_except(in, onnx::TensorProto::kRawDataFieldNumber, tensor, [&](int bytes) {
        if (bytes > 0)
          source.detached[&tensor] = blob_at(static_cast<uint64_t>(in.CurrentPosition()), static_cast<uint64_t>(bytes));
        require_well_formed(in.Skip(bytes));
      });
    });
  });
  require_well_formed(model.has_graph());
  const auto tables = options.map_tables ? embedding_tables(model.graph()) : std::unordered_set<std::string>{};
  for (auto& [tensor, blob] : source.detached) {
    if (blob.size < kMappedFrom || !tables.contains(tensor->name())) blob.map = {};
  }
  Model result = from_proto(model, source);
  result.files.assign(source.opened->files.begin(), source.opened->files.end());
  return result;
}

Model read_bytes(std::string_view bytes, DataSource source) {
  refuse_other_kinds(bytes);
  io::ArrayInputStream stream(bytes.data(), static_cast<int>(std::min<uint64_t>(bytes.size(), kProtobufLimit)));
  const auto blob_at = [&](uint64_t offset, uint64_t size) {
    return Blob{size, [=](std::span<char> destination) { std::memcpy(destination.data(), &bytes[offset], size); }};
  };
  return read_model(stream, bytes.size(), blob_at, std::move(source));
}

uint64_t serialized_size(const Model& model) {
  uint64_t weights = 0;
  onnx::ModelProto proto;
  to_proto(model, proto, [&](std::string_view bytes, onnx::TensorProto&) {
    weights += bytes.size() + 16;  // With the tag and lengths around them.
    return true;
  });
  return weights + proto.ByteSizeLong();
}

void save_with_external_data(const Model& model, const fs::path& path) {
  const fs::path data_path = fs::path(path) += ".data";
  onnx::ModelProto proto;
  // The model's file is written inside the data's, so that neither is replaced unless both were written.
  write_file(path, [&](std::ostream& model_file) {
    write_file(data_path, [&](std::ostream& data) {
      size_t offset = 0;
      to_proto(model, proto, [&](std::string_view bytes, onnx::TensorProto& tensor) {
        if (bytes.size() < kExternalFrom) return false;
        const auto describe = [&](const char* key, const std::string& value) {
          auto& entry = *tensor.add_external_data();
          entry.set_key(key);
          entry.set_value(value);
        };
        tensor.set_data_location(onnx::TensorProto::EXTERNAL);
        describe("location", data_path.filename().string());
        describe("offset", std::to_string(offset));
        describe("length", std::to_string(bytes.size()));
        const size_t padding = -bytes.size() % kExternalAlignment;
        data << bytes << std::string(padding, '\0');
        offset += bytes.size() + padding;
        return true;
      });
      require(proto.SerializeToOstream(&model_file) && model_file.flush(), "cannot write the graph");
    });
  });
}

}  // namespace

Model Model::load(const fs::path& path, const LoadOptions& options) {
  std::error_code ignored;
  const bool seekable = fs::is_regular_file(path, ignored);
  const std::string piped = seekable ? "" : read_file(path);
  return in_context([&] { return text("'{}'", path.string()); },
                    [&] {
                      if (!seekable) return read_bytes(piped, {});
                      const auto file = std::make_shared<OpenFile>(path);
                      refuse_other_kinds(file->start());
                      io::FileInputStream stream(file->descriptor());
                      const auto blob_at = [&](uint64_t offset, uint64_t size) { return file->blob(offset, size); };
                      Model model = read_model(stream, file->size(), blob_at,
                                               {fs::absolute(path).parent_path(), fs::canonical(path)}, options);
                      model.files.insert(model.files.begin(), fs::absolute(path));
                      return model;
                    });
}

Model Model::from_bytes(std::string_view bytes, const std::optional<fs::path>& data_folder) {
  return in_context([] { return "the model's bytes"; }, [&] { return read_bytes(bytes, {.folder = data_folder}); });
}

Model Model::parse(const std::string& source) {
  onnx::ModelProto proto;
  const auto status = onnx::OnnxParser::Parse(proto, source.c_str());
  require(status.IsOK(), "{}", status.ErrorMessage());
  return from_proto(proto, {});
}

std::string Model::to_bytes() const {
  onnx::ModelProto proto;
  to_proto(*this, proto);
  require(proto.ByteSizeLong() <= kProtobufLimit, "the model exceeds 2 GB, so it can only be saved to a file");
  return proto.SerializeAsString();
}

void Model::save(const fs::path& path) const {
  if (serialized_size(*this) > kProtobufLimit) {
    save_with_external_data(*this, path);
  } else {
    write_file(path, to_bytes());
  }
}

}  // namespace rushlight
