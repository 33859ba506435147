#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "rushlight/tensor.h"

namespace RUSHLIGHT_API rushlight {

/// ONNX's element types, with ONNX's numbers. Each but kString has an ATen dtype of its own. ATen has no float6, so
/// its UInt6 stands for float6e2m3, and its Int6 for float6e3m2.
/// Types narrower than a byte take one byte an element: integers sign-extended, float4 and float6 as their codes.
enum class ElementType : uint8_t {
  kUndefined,
  kFloat,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kInt32,
  kInt64,
  kString,
  kBool,
  kFloat16,
  kDouble,
  kUInt32,
  kUInt64,
  kComplex64,
  kComplex128,
  kBFloat16,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kUInt4,
  kInt4,
  kFloat4E2M1,
  kFloat8E8M0,
  kUInt2,
  kInt2,
  kFloat6E2M3,
  kFloat6E3M2,
};

/// Throws unless ONNX defines the number.
ElementType element_type_from_number(int64_t number);
/// Takes ONNX's spelling, such as "float16", in either case.
std::optional<ElementType> element_type_from_name(std::string_view name);
ElementType element_type_of(at::ScalarType dtype);
at::ScalarType dtype_of(ElementType type);
std::string_view name_of(ElementType type);
std::string_view name_of(at::ScalarType dtype);

/// The width of one element in a file.
int bit_width(at::ScalarType dtype);
/// float16, bfloat16, float or double: the floating-point types that ATen computes in.
bool is_real(at::ScalarType dtype);
/// Any integer type, from 2 to 64 bits. Not bool.
bool is_integer(at::ScalarType dtype);
bool is_unsigned(at::ScalarType dtype);

/// How `convert` treats a value that a float8 type cannot hold.
struct Narrowing {
  enum class Round : uint8_t { kUp, kDown, kNearest };
  bool saturate = true;
  Round exponent_rounding = Round::kUp;  ///< For float8e8m0 only.
};

/// Converts between any two numeric types, by the rules of ONNX's Cast.
Tensor convert(const Tensor& tensor, at::ScalarType to, Narrowing narrowing = {});

}  // namespace RUSHLIGHT_API rushlight
