// The innermost loops of the matrix product.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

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
  /// Where `ProductKernels::recodes_bytes`, bytes are turned into one of these two for the time of a product.
  kSmallBytes,  ///< The right operand is of uint8, and the left of int8 whose pairs are small. See `SmallRows`.
  kPairs,       ///< Two int16 make a word, in both operands.
  kCodes,       ///< See codes.h.
};

/// What a product of bytes writes. All other products write floats.
enum class Output : uint8_t {
  kFloats,
  kIntegers,  ///< The exact sums, as int32. The epilogue does not apply.
  kBytes,     ///< uint8. Of the epilogue only the bias applies, which counts steps of the output.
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

/// Where numbers that count steps of a quantization end up: between these bounds, rounded, plus the zero point.
struct Levels {
  float least = 0;
  float most = UINT8_MAX;
  int32_t zero_point = 0;

  /// The bytes of a quantization that stand for the real numbers from `low` to `high`.
  static Levels of(Quantization to, float low = -HUGE_VALF, float high = HUGE_VALF) {
    const auto steps = [&](float real) {
      return std::clamp(real / to.scale, static_cast<float>(-to.zero_point),
                        static_cast<float>(UINT8_MAX - to.zero_point));
    };
    return {steps(low), steps(high), to.zero_point};
  }
};

/// What the sums of a product of bytes stand for. Each array can be read in whole vectors.
struct IntegerScaling {
  int32_t input_zero_point = 0;
  /// A sum times this and its column's scale is a real number or, for an output of bytes, a number of their steps.
  float factor = 1;
  Levels levels;                         ///< For an output of bytes.
  const int32_t* column_sums = nullptr;  ///< Of the weights less their zero points.
  const int32_t* zero_points = nullptr;  ///< Of the weights. Null if they are all 0.
  const float* scales = nullptr;

  /// For the part of the output that starts at this column.
  IntegerScaling at(int64_t column) const {
    return {input_zero_point, factor, levels, column_sums + column, zero_points ? zero_points + column : nullptr,
            scales + column};
  }
};

/// x86 without VNNI multiplies bytes fastest in an instruction that saturates the sum of each two products to int16.
/// That loses nothing if the two int8 add up to at most 128 either way. Most activations do, less a centre near their
/// zero point. The few words that do not are set to 0, and multiplied apart.
struct SmallRows {
  struct Outlier {
    int32_t depth;
    int32_t even;  ///< Bytes 0 and 2 less the centre, as int16.
    int32_t odd;
  };

  int32_t* words;   ///< A vector's room follows the last row.
  int32_t* sums;    ///< Of each row, with its outliers.
  int32_t* starts;  ///< Where each row's outliers start, and the last one's end.
  Outlier* outliers;
  int64_t most_outliers;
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
  const SmallRows* small_rows = nullptr;
  const void* prefetch = nullptr;  ///< What to load meanwhile; if null, what follows this part of B.
  int64_t prefetch_bytes = 0;
};

struct ProductKernels {
  /// A tile of this many rows and a panel's columns has as many sums as fit in the registers.
  static constexpr int64_t kTileRows = 6;
  int64_t lanes;
  int64_t panel_width;
  /// For each storage but codes. A job of integers must be both first and last, and its sums are exact.
  std::array<void (*)(const PanelJob& job), 6> by_storage;
  /// Sums each row of the job's A, which is of uint8.
  void (*sum_rows)(int32_t* sums, const PanelJob& job);
  /// Whether no instruction sums products of bytes exactly, so that it pays to recode both operands beforehand.
  bool recodes_bytes;
  /// Returns false, having written only a part, if the job's A has too many outliers.
  bool (*centre_rows)(const SmallRows& out, int32_t centre, const PanelJob& job);
  /// Adds 128 to each int8.
  void (*flip_panel)(int32_t* out, const char* panel, int64_t words);
  /// These two write the pairs of bytes 0 and 2 of all words, and then those of bytes 1 and 3. The rows of the job's A
  /// become two matrices of words that lie `distance` apart, which needs a vector's room after each.
  void (*widen_rows)(int32_t* out, int64_t distance, const PanelJob& job);
  void (*widen_panel)(int32_t* out, const char* panel, int64_t words);

  void multiply(Storage storage, const PanelJob& job) const { by_storage[static_cast<size_t>(storage)](job); }
};
const ProductKernels& products();

}  // namespace rushlight::simd
