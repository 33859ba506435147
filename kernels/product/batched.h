// Batches of matrices with any strides, as attention and MatMul read them.
#pragma once

#include "kernels/product/product.h"

namespace rushlight::kernels {

struct Matrix {
  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  Matrix with_rows(Interval part) const {
    return {data + part.begin * row_stride, part.size(), columns, row_stride, column_stride};
  }
  Matrix with_columns(Interval part) const {
    return {data + part.begin * column_stride, rows, part.size(), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  bool operator==(const Matrix&) const = default;
};

/// The last two axes of a tensor, for each position of a batch shape that its other axes broadcast to.
class Matrices {
 public:
  Matrices(const Tensor& tensor, at::IntArrayRef batch_shape);
  /// The tensor holds floats.
  Matrix operator[](int64_t index) const;
  /// Some rows as floats. A tensor of float16 needs dense rows, which are widened into `room`.
  Matrix widened_rows(int64_t index, Interval rows, Scratch& room) const;

 private:
  int64_t offset_of(int64_t index) const;

  const at::Half* halves_ = nullptr;
  Matrix first_;
  at::DimVector sizes_;
  at::DimVector strides_;
};

/// The right operand of products on one thread. It is packed only where that pays.
class RightOperand {
 public:
  /// Packing takes about as long as multiplying so many rows.
  static constexpr int64_t kSetupRows = 32;

  /// Says which matrix the next products take, and about how many rows they have in all.
  void use(const Matrix& matrix, int64_t rows);
  /// `left` has unit column stride.
  void multiply(const Matrix& left, float* out, int64_t out_stride) const;

 private:
  Matrix matrix_{};
  std::optional<Panels> panels_;
  Scratch packed_;
};

/// MatMul. The result is undefined unless both are matrices, or batches of them, that fit and are not empty.
Tensor batched_product(const Tensor& a, const Tensor& b);

/// The tensor itself if its last axis has unit stride, and otherwise a copy.
inline Tensor with_dense_rows(const Tensor& x) { return x.stride(-1) == 1 ? x : dense(x); }

}  // namespace rushlight::kernels
