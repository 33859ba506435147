// Everything in a ModelProto but its tensors, into rushlight's own types.
#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

#include "runtime/onnx/proto.h"
#include "support/text.h"

namespace rushlight {
namespace {

using Kind = onnx::AttributeProto;

Graph from_proto(onnx::GraphProto& proto, const DataSource& source);

std::string canonical_domain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

template <class Field>
auto take_all(Field* field) {
  std::vector<typename Field::value_type> items(std::make_move_iterator(field->begin()),
                                                std::make_move_iterator(field->end()));
  field->Clear();
  return items;
}

template <class Field, class Convert>
auto convert_all(Field* field, const Convert& convert) {
  std::vector<decltype(convert(*field->begin()))> items;
  items.reserve(static_cast<size_t>(field->size()));
  for (auto& item : *field) items.push_back(convert(item));
  field->Clear();
  return items;
}

template <class Proto>
Opsets take_opsets(Proto& proto) {
  Opsets opsets;
  for (const auto& opset : proto.opset_import()) {
    int64_t& version = opsets[canonical_domain(opset.domain())];
    version = std::max(version, opset.version());
  }
  proto.clear_opset_import();
  return opsets;
}

template <class TensorType>
void read_tensor_type(const TensorType& proto, Type& type) {
  type.element = element_type_from_number(proto.elem_type());
  if (!proto.has_shape()) return;
  auto& shape = type.shape.emplace();
  for (const auto& dimension : proto.shape().dim()) {
    const auto size = dimension.has_dim_value() ? std::optional(dimension.dim_value()) : std::nullopt;
    shape.push_back({size, dimension.dim_param(), dimension.denotation()});
  }
}

ValueInfo read_value_info(onnx::ValueInfoProto& proto) {
  ValueInfo info{proto.name(), rushlight::from_proto(proto.type())};
  proto.clear_name();
  proto.clear_type();
  info.annotations = proto.SerializeAsString();
  return info;
}

SparseConstant from_proto(onnx::SparseTensorProto& proto, const DataSource& source) {
  return {rushlight::from_proto(*proto.mutable_values(), source),
          rushlight::from_proto(*proto.mutable_indices(), source), take_all(proto.mutable_dims())};
}

// Files from before IR version 2 leave the type out.
Kind::AttributeType kind_of(const onnx::AttributeProto& proto) {
  if (proto.type() != Kind::UNDEFINED) return proto.type();
  if (proto.has_f()) return Kind::FLOAT;
  if (proto.has_i()) return Kind::INT;
  if (proto.has_s()) return Kind::STRING;
  if (proto.has_t()) return Kind::TENSOR;
  if (proto.has_g()) return Kind::GRAPH;
  if (proto.floats_size() > 0) return Kind::FLOATS;
  return proto.strings_size() > 0 ? Kind::STRINGS : Kind::INTS;
}

decltype(Attribute::value) attribute_value(onnx::AttributeProto& proto, const DataSource& source) {
  if (!proto.ref_attr_name().empty()) return AttributeReference{proto.ref_attr_name(), proto.type()};
  const auto tensor = [&](onnx::TensorProto& item) { return rushlight::from_proto(item, source); };
  const auto nested = [&](auto& item) { return from_proto(item, source); };
  const auto type = [](const onnx::TypeProto& item) { return rushlight::from_proto(item); };
  switch (kind_of(proto)) {
    case Kind::FLOAT: return proto.f();
    case Kind::INT: return proto.i();
    case Kind::STRING: return proto.s();
    case Kind::TENSOR: return tensor(*proto.mutable_t());
    case Kind::SPARSE_TENSOR: return nested(*proto.mutable_sparse_tensor());
    case Kind::GRAPH: return nested(*proto.mutable_g());
    case Kind::TYPE_PROTO: return type(proto.tp());
    case Kind::FLOATS: return take_all(proto.mutable_floats());
    case Kind::STRINGS: return take_all(proto.mutable_strings());
    case Kind::TENSORS: return convert_all(proto.mutable_tensors(), tensor);
    case Kind::SPARSE_TENSORS: return convert_all(proto.mutable_sparse_tensors(), nested);
    case Kind::GRAPHS: return convert_all(proto.mutable_graphs(), nested);
    case Kind::TYPE_PROTOS: return convert_all(proto.mutable_type_protos(), type);
    default: return take_all(proto.mutable_ints());
  }
}

template <class Field>
Attributes take_attributes(Field* field, const DataSource& source) {
  Attributes attributes;
  for (onnx::AttributeProto& attribute : *field)
    attributes[attribute.name()] = rushlight::from_proto(attribute, source);
  field->Clear();
  return attributes;
}

template <class Proto>
std::vector<Node> take_nodes(Proto& owner, const DataSource& source) {
  return convert_all(owner.mutable_node(), [&](onnx::NodeProto& proto) {
    Node node{.op_type = proto.op_type(),
              .inputs = take_all(proto.mutable_input()),
              .outputs = take_all(proto.mutable_output()),
              .name = proto.name(),
              .domain = canonical_domain(proto.domain()),
              .overload = proto.overload()};
    node.attributes =
        in_context([&] { return node.label(); }, [&] { return take_attributes(proto.mutable_attribute(), source); });
    proto.clear_op_type();
    proto.clear_name();
    proto.clear_domain();
    proto.clear_overload();
    node.annotations = proto.SerializeAsString();
    return node;
  });
}

// Reading weights is mostly the kernel clearing and filling pages, which threads do side by side.
std::vector<Constant> take_initializers(onnx::GraphProto& proto, const DataSource& source) {
  std::vector<Constant> initializers(static_cast<size_t>(proto.initializer_size()));
  // The largest go first, so that no thread is left alone with one at the end.
  std::vector<std::pair<uint64_t, int>> order;
  for (const onnx::TensorProto& tensor : proto.initializer()) {
    uint64_t count = 1;
    for (const int64_t size : tensor.dims()) count *= static_cast<uint64_t>(size);
    order.emplace_back(count, std::ssize(order));
  }
  std::ranges::stable_sort(order, std::greater{}, [](const auto& entry) { return entry.first; });
  std::atomic<size_t> next = 0;
  at::parallel_for(0, proto.initializer_size(), 8, [&](int64_t, int64_t) {
    for (size_t turn = next++; turn < order.size(); turn = next++) {
      const int i = order[turn].second;
      initializers[static_cast<size_t>(i)] = rushlight::from_proto(*proto.mutable_initializer(i), source);
    }
  });
  proto.clear_initializer();
  return initializers;
}

Graph from_proto(onnx::GraphProto& proto, const DataSource& source) {
  Graph graph{
      .name = proto.name(),
      .inputs = convert_all(proto.mutable_input(), read_value_info),
      .outputs = convert_all(proto.mutable_output(), read_value_info),
      .initializers = take_initializers(proto, source),
      .sparse_initializers =
          convert_all(proto.mutable_sparse_initializer(), [&](auto& item) { return from_proto(item, source); }),
      .nodes = take_nodes(proto, source),
      .value_info = convert_all(proto.mutable_value_info(), read_value_info),
  };
  proto.clear_name();
  graph.annotations = proto.SerializeAsString();
  return graph;
}

}  // namespace

Type from_proto(const onnx::TypeProto& proto) {
  Type type{.denotation = proto.denotation()};
  if (proto.has_tensor_type()) {
    type.kind = Type::Kind::kTensor;
    read_tensor_type(proto.tensor_type(), type);
  } else if (proto.has_sparse_tensor_type()) {
    type.kind = Type::Kind::kSparseTensor;
    read_tensor_type(proto.sparse_tensor_type(), type);
  } else if (proto.has_sequence_type()) {
    type.kind = Type::Kind::kSequence;
    type.inner = {from_proto(proto.sequence_type().elem_type())};
  } else if (proto.has_map_type()) {
    type.kind = Type::Kind::kMap;
    type.element = element_type_from_number(proto.map_type().key_type());
    type.inner = {from_proto(proto.map_type().value_type())};
  } else if (proto.has_optional_type()) {
    type.kind = Type::Kind::kOptional;
    type.inner = {from_proto(proto.optional_type().elem_type())};
  } else if (proto.has_opaque_type()) {
    type.kind = Type::Kind::kOpaque;
    type.opaque_domain = proto.opaque_type().domain();
    type.opaque_name = proto.opaque_type().name();
  }
  return type;
}

Attribute from_proto(onnx::AttributeProto& proto, const DataSource& source) {
  onnx::AttributeProto rest;
  if (proto.has_doc_string()) rest.set_doc_string(proto.doc_string());
  return {attribute_value(proto, source), rest.SerializeAsString()};
}

Function from_proto(onnx::FunctionProto& proto, const DataSource& source) {
  Function function{
      .name = proto.name(),
      .domain = canonical_domain(proto.domain()),
      .overload = proto.overload(),
      .inputs = take_all(proto.mutable_input()),
      .outputs = take_all(proto.mutable_output()),
      .attribute_names = take_all(proto.mutable_attribute()),
      .defaults = take_attributes(proto.mutable_attribute_proto(), source),
      .nodes = take_nodes(proto, source),
      .opsets = take_opsets(proto),
  };
  proto.clear_name();
  proto.clear_domain();
  proto.clear_overload();
  function.annotations = proto.SerializeAsString();
  return function;
}

Model from_proto(onnx::ModelProto& proto, const DataSource& source) {
  Model model{
      .graph = from_proto(*proto.mutable_graph(), source),
      .functions = convert_all(proto.mutable_functions(), [&](auto& item) { return from_proto(item, source); }),
      .opsets = take_opsets(proto),
      .ir_version = proto.ir_version(),
      .producer_name = proto.producer_name(),
      .producer_version = proto.producer_version(),
      .domain = proto.domain(),
      .version = proto.model_version(),
      .doc = proto.doc_string(),
      .metadata = convert_all(proto.mutable_metadata_props(),
                              [](auto& entry) { return std::pair(entry.key(), entry.value()); }),
  };
  if (model.ir_version < 3) model.opsets.try_emplace("", 1);  // Such files have no imports.
  proto.clear_graph();
  proto.clear_ir_version();
  proto.clear_producer_name();
  proto.clear_producer_version();
  proto.clear_domain();
  proto.clear_model_version();
  proto.clear_doc_string();
  model.annotations = proto.SerializeAsString();
  return model;
}

}  // namespace rushlight
