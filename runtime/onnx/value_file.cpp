// The .pb files of ONNX's test layout: one value each.
#include <ATen/ATen.h>
#include <onnx/onnx-data.pb.h>

#include "runtime/onnx/proto.h"
#include "rushlight/carrier.h"
#include "rushlight/files.h"
#include "support/text.h"

namespace rushlight {
namespace {

namespace fs = std::filesystem;
using Kind = Type::Kind;

Type inner_of(const Type& type) { return type.inner.empty() ? Type{} : type.inner[0]; }

Value read(onnx::SequenceProto& proto, const Type& declared);

Value read(onnx::TensorProto& proto, const Type& /*declared*/) { return from_proto(proto, {}).value; }

Value empty_list(ElementType type) {
  if (type == ElementType::kString) return Strings{{0}, {}};
  return at::empty({0}, type == ElementType::kUndefined ? at::kFloat : dtype_of(type));
}

Value read(onnx::MapProto& proto, const Type& declared) {
  Map map;
  if (const ElementType key_type = element_type_from_number(proto.key_type()); key_type == ElementType::kString) {
    map.keys = Strings{{proto.string_keys_size()}, {proto.string_keys().begin(), proto.string_keys().end()}};
  } else {
    map.keys = convert(int_tensor(Ints(proto.keys().begin(), proto.keys().end())), dtype_of(key_type));
  }
  const std::vector<Value> items = read(*proto.mutable_values(), {}).sequence().items;
  const Carrier carrier(Carry::kBits, items);
  Tensors values;
  for (const Value& item : items) values.push_back(carrier.encode(item).reshape({-1}));
  map.values = items.empty() ? empty_list(inner_of(declared).element) : carrier.decode(at::cat(values));
  return map;
}

Value read(onnx::OptionalProto& proto, const Type& declared) {
  if (proto.has_tensor_value()) return read(*proto.mutable_tensor_value(), inner_of(declared));
  if (proto.has_sequence_value()) return read(*proto.mutable_sequence_value(), inner_of(declared));
  if (proto.has_map_value()) return read(*proto.mutable_map_value(), inner_of(declared));
  return {};
}

Value read(onnx::SequenceProto& proto, const Type& declared) {
  Sequence sequence;
  const auto read_all = [&](auto* field) {
    for (auto& item : *field) sequence.items.push_back(read(item, inner_of(declared)));
  };
  read_all(proto.mutable_tensor_values());
  read_all(proto.mutable_sequence_values());
  read_all(proto.mutable_map_values());
  read_all(proto.mutable_optional_values());
  return sequence;
}

template <class Proto>
Constant parse(const std::string& bytes, const Type& declared) {
  Proto proto;
  require(proto.ParseFromString(bytes), "not a serialized {}", proto.GetTypeName());
  Constant constant{.name = proto.name()};
  constant.value = read(proto, declared);
  return constant;
}

void write(const Value& value, onnx::SequenceProto& proto);

void write(const Value& value, onnx::TensorProto& proto) { to_proto(Constant{.value = value}, proto); }

void write(const Value& value, onnx::MapProto& proto) {
  const Map& map = value.map();
  proto.set_key_type(static_cast<int>(map.keys.element_type()));
  if (map.keys.is_strings()) {
    for (const std::string& key : map.keys.strings().items) proto.add_string_keys(key);
  } else {
    for (const int64_t key : to_ints(map.keys.tensor())) proto.add_keys(key);
  }
  const Carrier carrier(Carry::kBits, {&map.values, 1});
  Sequence values;
  for (const Tensor& item : carrier.encode(map.values).unbind()) values.items.push_back(carrier.decode(item));
  write(values, *proto.mutable_values());
}

void write(const Value& value, onnx::SequenceProto& proto) {
  proto.set_elem_type(onnx::SequenceProto::TENSOR);
  for (const Value& item : value.sequence().items) {
    if (item.is_map()) {
      proto.set_elem_type(onnx::SequenceProto::MAP);
      write(item, *proto.add_map_values());
    } else if (item.is_sequence()) {
      proto.set_elem_type(onnx::SequenceProto::SEQUENCE);
      write(item, *proto.add_sequence_values());
    } else {
      write(item, *proto.add_tensor_values());
    }
  }
}

void write(const Value& value, onnx::OptionalProto& proto) {
  if (value.is_none()) {
    proto.set_elem_type(onnx::OptionalProto::UNDEFINED);
  } else if (value.is_sequence()) {
    proto.set_elem_type(onnx::OptionalProto::SEQUENCE);
    write(value, *proto.mutable_sequence_value());
  } else if (value.is_map()) {
    proto.set_elem_type(onnx::OptionalProto::MAP);
    write(value, *proto.mutable_map_value());
  } else {
    proto.set_elem_type(onnx::OptionalProto::TENSOR);
    write(value, *proto.mutable_tensor_value());
  }
}

template <class Proto>
std::string serialize(const Constant& constant) {
  Proto proto;
  write(constant.value, proto);
  proto.set_name(constant.name);
  require(proto.ByteSizeLong() <= INT32_MAX, "'{}' exceeds the 2 GB that a .pb file can hold", constant.name);
  return proto.SerializeAsString();
}

// Calls `action` with the message type that stores this kind of value.
template <class Action>
auto with_message(Kind kind, const Action& action) {
  switch (kind) {
    case Kind::kSequence: return action(std::type_identity<onnx::SequenceProto>{});
    case Kind::kMap: return action(std::type_identity<onnx::MapProto>{});
    case Kind::kOptional: return action(std::type_identity<onnx::OptionalProto>{});
    default: return action(std::type_identity<onnx::TensorProto>{});
  }
}

}  // namespace

Constant load_proto_value(const fs::path& path, const Type& declared) {
  const std::string bytes = read_file(path);
  if (const auto kind = mistaken_kind(bytes); kind && (!bytes.empty() || declared.kind == Kind::kTensor))
    fail("'{}' is not an ONNX value: the file is {}", path.string(), *kind);
  const auto parse_as = [&]<class Proto>(std::type_identity<Proto>) { return parse<Proto>(bytes, declared); };
  return in_context([&] { return text("'{}'", path.string()); }, [&] { return with_message(declared.kind, parse_as); });
}

std::string proto_value_name(const fs::path& path) {
  const std::string bytes = read_file(path);
  // A tensor's name is field 8, which the other kinds lack. Theirs is field 1.
  if (onnx::TensorProto tensor; tensor.ParseFromString(bytes) && tensor.has_name()) return tensor.name();
  onnx::StringStringEntryProto first_field;
  return first_field.ParseFromString(bytes) ? first_field.key() : "";
}

void save_proto_value(const fs::path& path, const Constant& value, const Type& declared) {
  const Kind kind = declared.kind == Kind::kOptional ? declared.kind : Type::of(value.value).kind;
  write_file(path, with_message(kind, [&]<class Proto>(std::type_identity<Proto>) { return serialize<Proto>(value); }));
}

}  // namespace rushlight
