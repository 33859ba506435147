// Conversions between ONNX's protobuf messages and rushlight's own types.
#pragma once

#include <onnx/onnx_pb.h>

#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>

#include "rushlight/model.h"

namespace rushlight {

namespace onnx = ONNX_NAMESPACE;

/// Bytes that are read straight into their tensor, without passing through protobuf.
struct Blob {
  uint64_t size = 0;
  std::function<void(std::span<char> destination)> read;
  /// If set, the bytes stay in their file, and this gives them as a tensor.
  std::function<Tensor(at::IntArrayRef shape, at::ScalarType dtype)> map;
};

/// Where the data of tensors is found.
struct DataSource {
  std::optional<std::filesystem::path> folder;    ///< Of external data.
  std::optional<std::filesystem::path> resolved;  ///< Where the model really is, if it was reached by a link.
  std::unordered_map<const onnx::TensorProto*, Blob> detached;

  struct Opened {
    std::mutex mutex;
    std::set<std::filesystem::path> files;
  };
  std::shared_ptr<Opened> opened = std::make_shared<Opened>();  ///< The files of external data that were read.
};

/// These consume the message: what they leave in it becomes the annotations.
Constant from_proto(onnx::TensorProto& proto, const DataSource& source);
Attribute from_proto(onnx::AttributeProto& proto, const DataSource& source);
Function from_proto(onnx::FunctionProto& proto, const DataSource& source);
Model from_proto(onnx::ModelProto& proto, const DataSource& source);
Type from_proto(const onnx::TypeProto& proto);

/// Offered the bytes of each numeric tensor. Returns false to leave them in the message.
using DataSink = std::function<bool(std::string_view bytes, onnx::TensorProto& proto)>;

void to_proto(const Constant& constant, onnx::TensorProto& proto, const DataSink& sink = {});
void to_proto(const Type& type, onnx::TypeProto& proto);
void to_proto(const Node& node, onnx::NodeProto& proto, const DataSink& sink = {});
void to_proto(const Graph& graph, onnx::GraphProto& proto, const DataSink& sink = {});
void to_proto(const Model& model, onnx::ModelProto& proto, const DataSink& sink = {});

/// Restores the fields that `from_proto` left over.
void restore(const Annotations& annotations, google::protobuf::MessageLite& proto);

}  // namespace rushlight
