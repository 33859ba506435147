// TensorProto to and from a value.
#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/onnx/open_file.h"
#include "runtime/onnx/proto.h"
#include "rushlight/carrier.h"
#include "rushlight/memory.h"
#include "support/text.h"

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
    const int64_t first_bit = i * bits;
    // A code of six bits may end in the next byte.
    const int window = in[first_bit / 8] | in[(first_bit + bits - 1) / 8] << 8;
    const int code = (window >> (first_bit % 8)) & ((1 << bits) - 1);
    out[i] = static_cast<int8_t>((code ^ sign) - sign);
  }
  return result;
}

std::string pack(std::string_view elements, int bits) {
  std::string packed((elements.size() * static_cast<size_t>(bits) + 7) / 8, '\0');
  for (size_t i = 0; i < elements.size(); ++i) {
    const size_t first_bit = i * static_cast<size_t>(bits);
    const int window = (elements[i] & ((1 << bits) - 1)) << (first_bit % 8);
    packed[first_bit / 8] = static_cast<char>(packed[first_bit / 8] | window);
    if (window > UINT8_MAX) packed[first_bit / 8 + 1] = static_cast<char>(window >> 8);
  }
  return packed;
}

// Unlike the other narrow types, float6 is not packed in `int32_data`.
Tensor listed_float6(const onnx::TensorProto& proto, at::IntArrayRef shape, at::ScalarType dtype) {
  constexpr int kCodes = 1 << 6;
  const auto& codes = proto.int32_data();
  require(codes.size() == element_count(shape), "it has {} elements, but its shape is {}", codes.size(),
          describe(shape));
  require(std::ranges::all_of(codes, [](int code) { return code >= 0 && code < kCodes; }),
          "an element has more than six bits");
  Tensor result = allocate(shape, dtype);
  std::ranges::copy(codes, static_cast<uint8_t*>(result.data_ptr()));
  return result;
}

Value read_value(const onnx::TensorProto& proto, const DataSource& source) {
  const Ints shape(proto.dims().begin(), proto.dims().end());
  const ElementType type = element_type_from_number(proto.data_type());
  if (type == ElementType::kString) return Strings{shape, {proto.string_data().begin(), proto.string_data().end()}};
  const at::ScalarType dtype = dtype_of(type);
  if (bit_width(dtype) == 6 && proto.int32_data_size() > 0) return listed_float6(proto, shape, dtype);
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
