// NumPy's .npy format.
#include <ATen/ATen.h>
#include <re2/re2.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "rushlight/carrier.h"
#include "rushlight/memory.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kHeaderAlignment = 64;

using enum ElementType;
constexpr auto kCodes = std::to_array<std::pair<std::string_view, ElementType>>({
    {"b1", kBool},
    {"i1", kInt8},
    {"i2", kInt16},
    {"i4", kInt32},
    {"i8", kInt64},
    {"u1", kUInt8},
    {"u2", kUInt16},
    {"u4", kUInt32},
    {"u8", kUInt64},
    {"f2", kFloat16},
    {"f4", kFloat},
    {"f8", kDouble},
    {"c8", kComplex64},
    {"c16", kComplex128},
});

std::string_view code_of(ElementType type) {
  const auto* found = std::ranges::find_if(kCodes, [&](const auto& entry) { return entry.second == type; });
  return found == kCodes.end() ? "" : found->first;
}

struct Header {
  char byte_order = '|';
  char kind = 0;
  int64_t width = 0;  // Bytes, or characters for Unicode.
  bool column_major = false;
  Ints shape;
};

// Removes the header from the front of `bytes`.
Header take_header(std::string_view& bytes) {
  require(bytes.starts_with(kMagic) && bytes.size() >= 12, "not a .npy file");
  const size_t length_bytes = bytes[kMagic.size()] == 1 ? 2 : 4;
  size_t length = 0;
  std::memcpy(&length, &bytes[8], length_bytes);
  require(length <= bytes.size() - 8 - length_bytes, "the file is truncated");
  const std::string_view fields = bytes.substr(8 + length_bytes, length);
  bytes.remove_prefix(8 + length_bytes + length);

  static const RE2 kPickled(R"('descr':\s*'\|O')");
  static const RE2 kDtype(R"('descr':\s*'([<>|=])([a-zA-Z])(\d{1,9})')");
  static const RE2 kColumnMajor(R"('fortran_order':\s*True)");
  static const RE2 kShape(R"('shape':\s*\(([\d\s,L]*)\))");
  static const RE2 kSize(R"([\s,L]*(\d+))");
  require(!RE2::PartialMatch(fields, kPickled), "it holds pickled Python objects; save strings with dtype=str");
  Header header{.column_major = RE2::PartialMatch(fields, kColumnMajor)};
  std::string_view sizes;
  require(RE2::PartialMatch(fields, kDtype, &header.byte_order, &header.kind, &header.width) &&
              RE2::PartialMatch(fields, kShape, &sizes),
          "its header does not describe a plain array");
  for (int64_t size = 0; RE2::Consume(&sizes, kSize, &size);) header.shape.push_back(size);
  return header;
}

std::string from_utf32(std::string_view units) {
  std::string encoded;
  for (size_t i = 0; i < units.size(); i += 4) {
    utf8proc_int32_t character = 0;
    std::memcpy(&character, &units[i], 4);
    require(utf8proc_codepoint_valid(character), "it holds a character that is not Unicode");
    std::array<utf8proc_uint8_t, 4> buffer{};
    encoded.append(buffer.begin(), buffer.begin() + utf8proc_encode_char(character, buffer.data()));
  }
  return encoded;
}

std::string to_utf32(std::string_view encoded) {
  std::string units;
  while (!encoded.empty()) {
    utf8proc_int32_t character = 0;
    const auto length =
        utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(encoded.data()), std::ssize(encoded), &character);
    require(length > 0, "a string is not valid UTF-8, so NumPy cannot hold it; save to a folder instead");
    units.append(reinterpret_cast<const char*>(&character), 4);
    encoded.remove_prefix(static_cast<size_t>(length));
  }
  return units;
}

Value read_elements(const Header& header, std::string_view data, const Ints& shape, size_t item_bytes) {
  if (header.kind == 'U' || header.kind == 'S') {
    Strings strings{.shape = shape};
    for (size_t offset = 0; offset < data.size(); offset += item_bytes) {
      const std::string_view item = data.substr(offset, item_bytes);
      std::string& decoded = strings.items.emplace_back(header.kind == 'U' ? from_utf32(item) : std::string(item));
      decoded.erase(decoded.find_last_not_of('\0') + 1);
    }
    return strings;
  }
  const std::string code = text("{}{}", header.kind, header.width);
  const auto* found = std::ranges::find_if(kCodes, [&](const auto& entry) { return entry.first == code; });
  require(found != kCodes.end(), "ONNX has no type for NumPy's '{}'", code);
  const Tensor tensor = allocate(shape, dtype_of(found->second));
  std::ranges::copy(data, static_cast<char*>(tensor.data_ptr()));
  return found->second == kBool ? tensor.view(at::kByte) != 0 : tensor;
}

}  // namespace

Value parse_npy(std::string_view bytes) {
  const Header header = take_header(bytes);
  const int64_t item_bytes = header.kind == 'U' ? 4 * header.width : header.width;
  const auto size = static_cast<size_t>(element_count({element_count(header.shape), item_bytes}));
  require(bytes.size() >= size, "the file is truncated: it has {} bytes of data, not {}", bytes.size(), size);
  bytes = bytes.substr(0, size);
  std::string swapped;
  if (header.byte_order == '>' && header.kind != 'S') {
    swapped = bytes;
    const int64_t unit = header.kind == 'U' ? 4 : std::max<int64_t>(header.width / (header.kind == 'c' ? 2 : 1), 1);
    for (auto first = swapped.begin(); swapped.end() - first >= unit; first += unit) std::reverse(first, first + unit);
    bytes = swapped;
  }
  if (!header.column_major) return read_elements(header, bytes, header.shape, static_cast<size_t>(item_bytes));
  const Value transposed =
      read_elements(header, bytes, {header.shape.rbegin(), header.shape.rend()}, static_cast<size_t>(item_bytes));
  Ints axes;
  for (auto axis = std::ssize(header.shape); axis-- > 0;) axes.push_back(axis);
  const Carrier carrier(Carry::kBits, {&transposed, 1});
  return carrier.decode(carrier.encode(transposed).permute(axes).contiguous());
}

bool fits_npy(const Type& type) {
  if (type.kind == Type::Kind::kUnknown) return true;
  if (type.kind == Type::Kind::kOptional) return !type.inner.empty() && fits_npy(type.inner[0]);
  return type.kind == Type::Kind::kTensor &&
         (type.element == kUndefined || type.element == kString || !code_of(type.element).empty());
}

std::string to_npy(const Value& value) {
  require(fits_npy(Type::of(value)), "NumPy cannot hold {}; save to a folder instead", describe(value));
  std::string code(code_of(value.element_type()));
  std::string data;
  if (value.is_strings()) {
    Names items;
    size_t width = 4;
    for (const std::string& item : value.strings().items)
      width = std::max(width, items.emplace_back(to_utf32(item)).size());
    for (const std::string& item : items) data.append(item).append(width - item.size(), '\0');
    code = text("U{}", width / 4);
  } else {
    const Tensor host = value.tensor().cpu().contiguous();
    data.assign(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
  }
  std::string fields = text("{{'descr': '<{}', 'fortran_order': False, 'shape': ({})}}", code,
                            join(value.shape(), "", [](int64_t size) { return text("{},", size); }));
  fields.append(-(fields.size() + 11) % kHeaderAlignment, ' ').push_back('\n');
  const std::array<char, 4> version_and_length{1, 0, static_cast<char>(fields.size()),
                                               static_cast<char>(fields.size() >> 8)};
  return std::string(kMagic).append(version_and_length.data(), 4).append(fields).append(data);
}

}  // namespace rushlight
