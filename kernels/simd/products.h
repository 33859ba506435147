// The innermost loops of the matrix product.
#pragma once

#include <array>

#include "kernels/simd/simd.h"

namespace rushlight::simd {

/// A step along the depth of a product reads so many bytes of the left operand: one float, or four uint8.
inline constexpr int64_t kWord = 4;

/// How the right operand is held.
enum class Storage : uint8_t {
  kFloats,
  kHalves,  ///< These two are widened in registers.
  kBFloat16s,
  kBytes,  ///< Four int8 that follow each other in a column make a word. The left operand is of uint8.
  kCodes,  ///< See codes.h.
};

/// What a product of bytes writes. All other products write floats.
enum class Output : uint8_t {
  kFloats,
  kIntegers,  ///< The exact sums, as int32. The epilogue does not apply.
  kBytes,     ///< uint8. Of the epilogue, only the bias and the bounds apply.
};

constexpr int64_t bytes_of(Storage storage) {
  return storage == Storage::kHalves || storage == Storage::kBFloat16s ? 2 : kWord;
}
constexpr int64_t bytes_of(Output output) { return output == Output::kBytes ? 1 : kWord; }

/// A uint8 stands for (itself - zero_point) * scale.
struct Quantization {
  float scale = 1;
  int32_t zero_point = 0;
};

/// What the sums of a product of bytes stand for. Each array can be read in whole vectors.
struct IntegerScaling {
  Quantization input;
  Quantization output;
  const int32_t* column_sums = nullptr;  ///< Of the weights less their zero points.
  const int32_t* zero_points = nullptr;  ///< Of the weights. Null if they are all 0.
  const float* scales = nullptr;

  /// For the part of the output that starts at this column.
  IntegerScaling at(int64_t column) const {
    return {input, output, column_sums + column, zero_points ? zero_points + column : nullptr, scales + column};
  }
};

/// Some rows of A times one panel of B, over part of their depth.
struct PanelJob {
  int64_t rows = 0;
  int64_t columns = 0;
  const char* a = nullptr;
  int64_t a_stride = 0;                ///< In bytes, like the two below.
  const int64_t* a_offsets = nullptr;  ///< Of each row, if they are not evenly spaced.
  std::span<const int64_t> segments;   ///< A row is read in pieces that start at these offsets.
  int64_t depth = 0;                   ///< The words in each piece.
  const char* b = nullptr;
  int64_t b_stride = 0;  ///< In bytes. A row of the panel can be read in whole vectors.
  void* c = nullptr;
  int64_t c_stride = 0;  ///< In elements.
  bool is_first = true;  ///< Otherwise the sums are added to C.
  bool is_last = true;
  Output output = Output::kFloats;
  Epilogue epilogue;
  const IntegerScaling* scaling = nullptr;  ///< For bytes.
  const int32_t* row_sums = nullptr;        ///< Of A, if the weights have zero points.
  const void* prefetch = nullptr;           ///< What to load meanwhile; if null, what follows this part of B.
  int64_t prefetch_bytes = 0;
};

struct ProductKernels {
  /// A tile of this many rows and a panel's columns has as many sums as fit in the registers.
  static constexpr int64_t kTileRows = 6;
  int64_t lanes;
  int64_t panel_width;
  /// For each storage but codes. A job of bytes must be both first and last, and its sums are exact.
  std::array<void (*)(const PanelJob& job), 4> by_storage;
  /// Sums each row of the job's A, which is of uint8.
  void (*sum_rows)(int32_t* sums, const PanelJob& job);

  void multiply(Storage storage, const PanelJob& job) const { by_storage[static_cast<size_t>(storage)](job); }
};
const ProductKernels& products();

}  // namespace rushlight::simd
