#pragma once

#include "kernels/common.h"
#include "kernels/simd/products.h"

namespace rushlight::kernels {

/// Some rows of uint8, in the form in which this processor multiplies them fastest with exact sums.
class ByteRows {
 public:
  /// It takes the left operand of `job`, and points the job at that form. `depth` counts words.
  ByteRows(simd::PanelJob& job, int64_t depth, const simd::IntegerScaling& scaling);
  ByteRows(const ByteRows&) = delete;
  ByteRows& operator=(const ByteRows&) = delete;
  ~ByteRows() = default;

  /// Runs that job, once it has been pointed at the packed panel that starts at this column.
  void multiply(simd::PanelJob& job, int64_t column) const;

 private:
  bool centre(simd::PanelJob& job);
  void widen(simd::PanelJob& job);
  void point_at_rows(simd::PanelJob& job, size_t segments) const;

  const simd::ProductKernels& kernels_ = simd::products();
  int64_t depth_;
  simd::IntegerScaling scaling_;
  simd::Storage storage_ = simd::Storage::kBytes;
  Scratch rows_;
  Scratch panel_;
  Scratch lists_;  // The sums of the rows, and what else `SmallRows` points to.
  simd::SmallRows small_rows_{};
  std::array<int64_t, 2> segments_{};
};

}  // namespace rushlight::kernels
