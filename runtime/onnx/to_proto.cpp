// rushlight's own types into a ModelProto.
#include <c10/util/overloaded.h>

#include "runtime/onnx/proto.h"

namespace rushlight {
namespace {

using Kind = onnx::AttributeProto;

template <class Items, class Field>
void assign(const Items& items, Field* field) {
  field->Assign(items.begin(), items.end());
}

template <class Proto>
void write_opsets(const Opsets& opsets, Proto& proto) {
  for (const auto& [domain, version] : opsets) {
    auto& opset = *proto.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(version);
  }
}

template <class TensorType>
void write_tensor_type(const Type& type, TensorType& proto) {
  proto.set_elem_type(static_cast<int>(type.element));
  if (!type.shape) return;
  auto& shape = *proto.mutable_shape();
  for (const Dimension& dimension : *type.shape) {
    auto& written = *shape.add_dim();
    if (!dimension.symbol.empty()) written.set_dim_param(dimension.symbol);
    if (dimension.size) written.set_dim_value(*dimension.size);
    if (!dimension.denotation.empty()) written.set_denotation(dimension.denotation);
  }
}

template <class Field>
void write_value_infos(const std::vector<ValueInfo>& infos, Field* field) {
  for (const ValueInfo& info : infos) {
    onnx::ValueInfoProto& proto = *field->Add();
    restore(info.annotations, proto);
    proto.set_name(info.name);
    if (info.type.kind != Type::Kind::kUnknown) to_proto(info.type, *proto.mutable_type());
  }
}

void write_sparse(const SparseConstant& sparse, onnx::SparseTensorProto& proto, const DataSink& sink) {
  to_proto(sparse.values, *proto.mutable_values(), sink);
  to_proto(sparse.indices, *proto.mutable_indices(), sink);
  assign(sparse.shape, proto.mutable_dims());
}

void write_attribute(const std::string& name, const Attribute& attribute, onnx::AttributeProto& proto,
                     const DataSink& sink) {
  restore(attribute.annotations, proto);
  proto.set_name(name);
  const auto write =
      c10::overloaded([&](int64_t value) { return proto.set_i(value), Kind::INT; },
                      [&](float value) { return proto.set_f(value), Kind::FLOAT; },
                      [&](const std::string& value) { return proto.set_s(value), Kind::STRING; },
                      [&](const Constant& value) { return to_proto(value, *proto.mutable_t(), sink), Kind::TENSOR; },
                      [&](const SparseConstant& value) {
                        return write_sparse(value, *proto.mutable_sparse_tensor(), sink), Kind::SPARSE_TENSOR;
                      },
                      [&](const Graph& value) { return to_proto(value, *proto.mutable_g(), sink), Kind::GRAPH; },
                      [&](const Type& value) { return to_proto(value, *proto.mutable_tp()), Kind::TYPE_PROTO; },
                      [&](const Ints& values) { return assign(values, proto.mutable_ints()), Kind::INTS; },
                      [&](const Floats& values) { return assign(values, proto.mutable_floats()), Kind::FLOATS; },
                      [&](const Names& values) { return assign(values, proto.mutable_strings()), Kind::STRINGS; },
                      [&](const std::vector<Constant>& values) {
                        for (const Constant& value : values) to_proto(value, *proto.add_tensors(), sink);
                        return Kind::TENSORS;
                      },
                      [&](const std::vector<SparseConstant>& values) {
                        for (const SparseConstant& value : values)
                          write_sparse(value, *proto.add_sparse_tensors(), sink);
                        return Kind::SPARSE_TENSORS;
                      },
                      [&](const std::vector<Graph>& values) {
                        for (const Graph& value : values) to_proto(value, *proto.add_graphs(), sink);
                        return Kind::GRAPHS;
                      },
                      [&](const std::vector<Type>& values) {
                        for (const Type& value : values) to_proto(value, *proto.add_type_protos());
                        return Kind::TYPE_PROTOS;
                      },
                      [&](const AttributeReference& reference) {
                        proto.set_ref_attr_name(reference.name);
                        return static_cast<Kind::AttributeType>(reference.kind);
                      });
  proto.set_type(std::visit(write, attribute.value));
}

void write_function(const Function& function, onnx::FunctionProto& proto, const DataSink& sink) {
  restore(function.annotations, proto);
  proto.set_name(function.name);
  proto.set_domain(function.domain);
  if (!function.overload.empty()) proto.set_overload(function.overload);
  assign(function.inputs, proto.mutable_input());
  assign(function.outputs, proto.mutable_output());
  assign(function.attribute_names, proto.mutable_attribute());
  for (const auto& [name, value] : function.defaults) write_attribute(name, value, *proto.add_attribute_proto(), sink);
  for (const Node& node : function.nodes) to_proto(node, *proto.add_node(), sink);
  write_opsets(function.opsets, proto);
}

}  // namespace

void restore(const Annotations& annotations, google::protobuf::MessageLite& proto) {
  require(proto.MergeFromString(annotations), "the annotations are not a serialized {}", proto.GetTypeName());
}

void to_proto(const Type& type, onnx::TypeProto& proto) {
  const Type inner = type.inner.empty() ? Type{} : type.inner[0];
  if (!type.denotation.empty()) proto.set_denotation(type.denotation);
  switch (type.kind) {
    case Type::Kind::kUnknown: break;
    case Type::Kind::kTensor: write_tensor_type(type, *proto.mutable_tensor_type()); break;
    case Type::Kind::kSparseTensor: write_tensor_type(type, *proto.mutable_sparse_tensor_type()); break;
    case Type::Kind::kSequence: to_proto(inner, *proto.mutable_sequence_type()->mutable_elem_type()); break;
    case Type::Kind::kOptional: to_proto(inner, *proto.mutable_optional_type()->mutable_elem_type()); break;
    case Type::Kind::kMap:
      proto.mutable_map_type()->set_key_type(static_cast<int>(type.element));
      to_proto(inner, *proto.mutable_map_type()->mutable_value_type());
      break;
    case Type::Kind::kOpaque:
      proto.mutable_opaque_type()->set_domain(type.opaque_domain);
      proto.mutable_opaque_type()->set_name(type.opaque_name);
      break;
  }
}

void to_proto(const Node& node, onnx::NodeProto& proto, const DataSink& sink) {
  restore(node.annotations, proto);
  proto.set_op_type(node.op_type);
  if (!node.name.empty()) proto.set_name(node.name);
  if (!node.domain.empty()) proto.set_domain(node.domain);
  if (!node.overload.empty()) proto.set_overload(node.overload);
  assign(node.inputs, proto.mutable_input());
  assign(node.outputs, proto.mutable_output());
  for (const auto& [name, value] : node.attributes) write_attribute(name, value, *proto.add_attribute(), sink);
}

void to_proto(const Graph& graph, onnx::GraphProto& proto, const DataSink& sink) {
  restore(graph.annotations, proto);
  proto.set_name(graph.name);
  write_value_infos(graph.inputs, proto.mutable_input());
  write_value_infos(graph.outputs, proto.mutable_output());
  write_value_infos(graph.value_info, proto.mutable_value_info());
  for (const Constant& initializer : graph.initializers) to_proto(initializer, *proto.add_initializer(), sink);
  for (const SparseConstant& sparse : graph.sparse_initializers)
    write_sparse(sparse, *proto.add_sparse_initializer(), sink);
  for (const Node& node : graph.nodes) to_proto(node, *proto.add_node(), sink);
}

void to_proto(const Model& model, onnx::ModelProto& proto, const DataSink& sink) {
  restore(model.annotations, proto);
  proto.set_ir_version(model.ir_version);
  if (!model.producer_name.empty()) proto.set_producer_name(model.producer_name);
  if (!model.producer_version.empty()) proto.set_producer_version(model.producer_version);
  if (!model.domain.empty()) proto.set_domain(model.domain);
  if (model.version != 0) proto.set_model_version(model.version);
  if (!model.doc.empty()) proto.set_doc_string(model.doc);
  for (const auto& [key, value] : model.metadata) {
    auto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  write_opsets(model.opsets, proto);
  to_proto(model.graph, *proto.mutable_graph(), sink);
  for (const Function& function : model.functions) write_function(function, *proto.add_functions(), sink);
}

}  // namespace rushlight
