#include "kernels/product/batched.h"

#include <ATen/ExpandUtils.h>

namespace rushlight::kernels {

Matrices::Matrices(const Tensor& tensor, at::IntArrayRef batch_shape)
    : sizes_(batch_shape), strides_(batch_shape.size(), 0) {
  const auto size = [&](int64_t from_back) { return from_back <= tensor.dim() ? tensor.size(-from_back) : 1; };
  const auto stride = [&](int64_t from_back) { return size(from_back) == 1 ? 0 : tensor.stride(-from_back); };
  first_ = {floats(tensor), size(2), size(1), stride(2), stride(1)};
  for (size_t i = 0; i < sizes_.size(); ++i) strides_[i] = stride(static_cast<int64_t>(sizes_.size() - i) + 2);
}

Matrix Matrices::operator[](int64_t index) const {
  Matrix matrix = first_;
  for (size_t i = sizes_.size(); i-- > 0; index /= sizes_[i]) matrix.data += index % sizes_[i] * strides_[i];
  return matrix;
}

void RightOperand::use(const Matrix& matrix, int64_t rows) {
  constexpr int64_t kRowsWorthTransposing = 5;
  constexpr int64_t kRowsWorthCopying = 48;
  if (matrix.data == matrix_.data) return;  // Heads may share their keys.
  matrix_ = matrix;
  if (matrix.row_stride == 1 && rows < kRowsWorthTransposing) {
    panels_.reset();
  } else if (matrix.column_stride == 1 && matrix.row_stride > 0 && matrix.columns % simd::products().lanes == 0 &&
             rows < kRowsWorthCopying) {
    panels_ = {reinterpret_cast<const char*>(matrix.data), matrix.rows, matrix.columns, matrix.row_stride * 4};
  } else {
    if (!packed_.defined()) packed_ = allocate({packed_size(matrix.rows, matrix.columns)});
    panels_ = pack(packed_.data_ptr<float>(), matrix.data, matrix.rows, matrix.columns, matrix.row_stride,
                   matrix.column_stride);
  }
}

void RightOperand::multiply(const Matrix& left, float* out, int64_t out_stride) const {
  if (panels_) {
    kernels::multiply(Rows::of(left.data, left.rows, left.row_stride), *panels_, {out, out_stride});
    return;
  }
  for (int64_t row = 0; row < left.rows; ++row) {
    simd::rows().dots(out + row * out_stride, left.data + row * left.row_stride, matrix_.rows, matrix_.data,
                      matrix_.column_stride, matrix_.columns);
  }
}

Tensor batched_product(const Tensor& a, const Tensor& b) {
  if (a.dim() < 2 || b.dim() < 2 || a.size(-1) != b.size(-2) || a.numel() == 0 || b.numel() == 0) return {};
  const auto leading = [](const Tensor& x) { return x.sizes().slice(0, x.sizes().size() - 2); };
  const at::DimVector batch = at::infer_size_dimvector(leading(a), leading(b));
  const int64_t rows = a.size(-2);
  const int64_t columns = b.size(-1);
  at::DimVector shape = batch;
  shape.append({rows, columns});
  Tensor y = allocate(shape);
  const Tensor left = with_dense_rows(a);
  const Matrices lefts(left, batch);
  const Matrices rights(b, batch);
  parallel_ranges(element_count(batch), (rows + 8) * columns * a.size(-1) / 8, [&](int64_t begin, int64_t end) {
    RightOperand right;
    for (int64_t i = begin; i < end; ++i) {
      right.use(rights[i], rows);
      right.multiply(lefts[i], y.data_ptr<float>() + i * rows * columns, columns);
    }
  });
  return y;
}

}  // namespace rushlight::kernels
