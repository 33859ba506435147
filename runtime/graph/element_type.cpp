#include "rushlight/element_type.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "rushlight/error.h"

namespace rushlight {
namespace {

using Dtype = at::ScalarType;

enum class Family : uint8_t { kOther, kSigned, kUnsigned };

struct Row {
  std::string_view name;
  Dtype dtype;
  int bits;
  Family family = Family::kOther;
};

// Indexed by ElementType.
constexpr auto kRows = std::to_array<Row>({
    {"undefined", Dtype::Undefined, 0},
    {"float", Dtype::Float, 32},
    {"uint8", Dtype::Byte, 8, Family::kUnsigned},
    {"int8", Dtype::Char, 8, Family::kSigned},
    {"uint16", Dtype::UInt16, 16, Family::kUnsigned},
    {"int16", Dtype::Short, 16, Family::kSigned},
    {"int32", Dtype::Int, 32, Family::kSigned},
    {"int64", Dtype::Long, 64, Family::kSigned},
    {"string", Dtype::Undefined, 0},
    {"bool", Dtype::Bool, 8},
    {"float16", Dtype::Half, 16},
    {"double", Dtype::Double, 64},
    {"uint32", Dtype::UInt32, 32, Family::kUnsigned},
    {"uint64", Dtype::UInt64, 64, Family::kUnsigned},
    {"complex64", Dtype::ComplexFloat, 64},
    {"complex128", Dtype::ComplexDouble, 128},
    {"bfloat16", Dtype::BFloat16, 16},
    {"float8e4m3fn", Dtype::Float8_e4m3fn, 8},
    {"float8e4m3fnuz", Dtype::Float8_e4m3fnuz, 8},
    {"float8e5m2", Dtype::Float8_e5m2, 8},
    {"float8e5m2fnuz", Dtype::Float8_e5m2fnuz, 8},
    {"uint4", Dtype::UInt4, 4, Family::kUnsigned},
    {"int4", Dtype::Int4, 4, Family::kSigned},
    {"float4e2m1", Dtype::Float4_e2m1fn_x2, 4},
    {"float8e8m0", Dtype::Float8_e8m0fnu, 8},
    {"uint2", Dtype::UInt2, 2, Family::kUnsigned},
    {"int2", Dtype::Int2, 2, Family::kSigned},
    {"float6e2m3", Dtype::UInt6, 6},
    {"float6e3m2", Dtype::Int6, 6},
});

constexpr auto kTypeOfDtype = [] {
  std::array<ElementType, static_cast<size_t>(Dtype::NumOptions)> types{};
  for (size_t i = 0; i < kRows.size(); ++i) {
    if (kRows[i].dtype != Dtype::Undefined) types[static_cast<size_t>(kRows[i].dtype)] = static_cast<ElementType>(i);
  }
  return types;
}();

const Row& row(ElementType type) { return kRows[static_cast<size_t>(type)]; }
const Row& row(Dtype dtype) { return row(element_type_of(dtype)); }

}  // namespace

ElementType element_type_from_number(int64_t number) {
  require(number >= 0 && number < std::ssize(kRows), "{} is not an element type that ONNX defines", number);
  return static_cast<ElementType>(number);
}

std::optional<ElementType> element_type_from_name(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (size_t i = 1; i < kRows.size(); ++i) {
    if (std::ranges::equal(name, kRows[i].name, {}, lower, lower)) return static_cast<ElementType>(i);
  }
  return std::nullopt;
}

ElementType element_type_of(at::ScalarType dtype) { return kTypeOfDtype[static_cast<size_t>(dtype)]; }

at::ScalarType dtype_of(ElementType type) {
  require(row(type).dtype != Dtype::Undefined, "{} is not a numeric type", row(type).name);
  return row(type).dtype;
}

std::string_view name_of(ElementType type) { return row(type).name; }
std::string_view name_of(at::ScalarType dtype) { return row(dtype).name; }
int bit_width(at::ScalarType dtype) { return row(dtype).bits; }
bool is_integer(at::ScalarType dtype) { return row(dtype).family != Family::kOther; }
bool is_unsigned(at::ScalarType dtype) { return row(dtype).family == Family::kUnsigned; }

bool is_real(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
}

}  // namespace rushlight
