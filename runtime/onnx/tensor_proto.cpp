// TensorProto to and from a value.
#include <ATen/ATen.h>

#include <bit>
#include <cstring>

#include "runtime/onnx/open_file.h"
#include "runtime/onnx/proto.h"
#include "rushlight/carrier.h"
#include "rushlight/memory.h"

namespace rushlight {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX stores tensors little-endian");

uint64_t stored_size(int64_t count, at::ScalarType dtype) {
  require(count <= INT64_MAX / 128, "{} elements are too many", count);
  return (static_cast<uint64_t>(count) * static_cast<uint64_t>(bit_width(dtype)) + 7) / 8;
}

Blob blob_of(std::string_view bytes) {
  return {bytes.size(), [bytes](std::span<char> destination) { bytes.copy(destination.data(), destination.size()); }};
}

// A typed field holds each element, or each byte of packed ones, in the low bytes of a wider number.
template <class Field>
Blob blob_of(const Field& field, size_t bytes_each) {
  return {static_cast<size_t>(field.size()) * bytes_each, [&field, bytes_each](std::span<char> destination) {
            char* next = destination.data();
            for (const auto number : field)
              next = static_cast<char*>(std::memcpy(next, &number, bytes_each)) + bytes_each;
          }};
}

Blob data_of(const onnx::TensorProto& proto, at::ScalarType dtype, uint64_t size, const DataSource& source) {
  if (proto.data_location() == onnx::TensorProto::EXTERNAL) return external_data(proto, size, source);
  if (const auto found = source.detached.find(&proto); found != source.detached.end()) return found->second;
  if (!proto.raw_data().empty()) return blob_of(proto.raw_data());
  switch (dtype) {
    case at::kFloat:
    case at::kComplexFloat: return blob_of(proto.float_data(), sizeof(float));
    case at::kDouble:
    case at::kComplexDouble: return blob_of(proto.double_data(), sizeof(double));
    case at::kLong: return blob_of(proto.int64_data(), sizeof(int64_t));
    case at::kUInt32:
    case at::kUInt64: return blob_of(proto.uint64_data(), c10::elementSize(dtype));
    default: return blob_of(proto.int32_data(), c10::elementSize(dtype));
  }
}

Tensor unpack(const Tensor& packed, at::IntArrayRef shape, at::ScalarType dtype) {
  const int bits = bit_width(dtype);
  const int sign = is_integer(dtype) && !is_unsigned(dtype) ? 1 << (bits - 1) : 0;
  Tensor result = allocate(shape, dtype);
  const auto* in = packed.const_data_ptr<uint8_t>();
  auto* out = static_cast<int8_t*>(result.data_ptr());
  for (int64_t i = 0; i < result.numel(); ++i) {
    const int code = (in[i * bits / 8] >> (i * bits % 8)) & ((1 << bits) - 1);
    out[i] = static_cast<int8_t>((code ^ sign) - sign);
  }
  return result;
}

std::string pack(std::string_view elements, int bits) {
  std::string packed((elements.size() * static_cast<size_t>(bits) + 7) / 8, '\0');
  for (size_t i = 0; i < elements.size(); ++i) {
    const size_t bit = i * static_cast<size_t>(bits);
    packed[bit / 8] = static_cast<char>(packed[bit / 8] | ((elements[i] & ((1 << bits) - 1)) << (bit % 8)));
  }
  return packed;
}

Value read_value(const onnx::TensorProto& proto, const DataSource& source) {
  const Ints shape(proto.dims().begin(), proto.dims().end());
  const ElementType type = element_type_from_number(proto.data_type());
  if (type == ElementType::kString) return Strings{shape, {proto.string_data().begin(), proto.string_data().end()}};
  const at::ScalarType dtype = dtype_of(type);
  const uint64_t size = stored_size(element_count(shape), dtype);
  const Blob blob = data_of(proto, dtype, size, source);
  if (blob.size != size)
    fail("it has {} bytes of data, but {}{} needs {}", blob.size, name_of(type), describe(shape), size);
  const bool is_packed = bit_width(dtype) < 8;
  if (blob.map && is_real(dtype)) return blob.map(shape, dtype);
  Tensor data = is_packed ? allocate({static_cast<int64_t>(size)}, at::kByte) : allocate(shape, dtype);
  if (size > 0) blob.read({static_cast<char*>(data.data_ptr()), size});
  if (dtype == at::kBool) return data.view(at::kByte) != 0;
  return is_packed ? unpack(data, shape, dtype) : data;
}

}  // namespace

Constant from_proto(onnx::TensorProto& proto, const DataSource& source) {
  Constant constant{.name = proto.name()};
  constant.value =
      in_context([&] { return text("tensor '{}'", proto.name()); }, [&] { return read_value(proto, source); });
  onnx::TensorProto rest;
  if (proto.has_doc_string()) rest.set_doc_string(proto.doc_string());
  rest.mutable_metadata_props()->Swap(proto.mutable_metadata_props());
  constant.annotations = rest.SerializeAsString();
  proto = {};
  return constant;
}

void to_proto(const Constant& constant, onnx::TensorProto& proto, const DataSink& sink) {
  restore(constant.annotations, proto);
  const Value& value = constant.value;
  if (!constant.name.empty()) proto.set_name(constant.name);
  proto.mutable_dims()->Assign(value.shape().begin(), value.shape().end());
  proto.set_data_type(static_cast<int>(value.element_type()));
  if (value.is_strings()) {
    proto.mutable_string_data()->Assign(value.strings().items.begin(), value.strings().items.end());
    return;
  }
  const Tensor host = Carrier(Carry::kBits, {&value, 1}).encode(value).detach().cpu().contiguous();
  std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
  std::string packed;
  if (const int bits = bit_width(value.tensor().scalar_type()); bits < 8) bytes = packed = pack(bytes, bits);
  if (!sink || !sink(bytes, proto)) proto.set_raw_data(bytes);
}

}  // namespace rushlight
