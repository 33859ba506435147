#include "kernels/product/batched.h"

#include <ATen/ExpandUtils.h>

namespace rushlight::kernels {

Matrices::Matrices(const Tensor& tensor, at::IntArrayRef batch_shape) {
  const auto size = [&](int64_t from_back) { return from_back <= tensor.dim() ? tensor.size(-from_back) : 1; };
  const auto stride = [&](int64_t from_back) { return size(from_back) == 1 ? 0 : tensor.stride(-from_back); };
  if (tensor.scalar_type() == at::kHalf) halves_ = tensor.const_data_ptr<at::Half>();
  first_ = {halves_ ? nullptr : floats(tensor), size(2), size(1), stride(2), stride(1)};
  for (int64_t from_back = std::ssize(batch_shape) + 2; const int64_t batch_size : batch_shape) {
    sizes_.push_back(batch_size);
    strides_.push_back(stride(from_back--));
  }
}

int64_t Matrices::offset_of(int64_t index) const {
  int64_t offset = 0;
  for (size_t i = sizes_.size(); i-- > 0; index /= sizes_[i]) offset += index % sizes_[i] * strides_[i];
  return offset;
}

Matrix Matrices::operator[](int64_t index) const {
  Matrix matrix = first_;
  matrix.data += offset_of(index);
  return matrix;
}

Matrix Matrices::widened_rows(int64_t index, Interval rows, Scratch& room) const {
  if (!halves_) return (*this)[index].with_rows(rows);
  const int64_t width = first_.columns;
  if (room.size() < rows.size() * width) room = Scratch(rows.size() * width);
  const at::Half* first = halves_ + offset_of(index) + rows.begin * first_.row_stride;
  const int64_t together = first_.row_stride == width ? rows.size() : 1;
  for (int64_t row = 0; row < rows.size(); row += together)
    simd::rows().widen_halves(room.data() + row * width, first + row * first_.row_stride, together * width);
  return {room.data(), rows.size(), width, width, 1};
}

void RightOperand::use(const Matrix& matrix, int64_t rows) {
  // Fewer rows go faster as dot products with the columns, or with the matrix read where it lies.
  constexpr int64_t kRowsWorthTransposing = 5;
  constexpr int64_t kRowsWorthCopying = 48;
  if (matrix == matrix_) return;  // Heads may share their keys.
  matrix_ = matrix;
  if (matrix.row_stride == 1 && rows < kRowsWorthTransposing) {
    panels_.reset();
  } else if (matrix.column_stride == 1 && matrix.row_stride > 0 && matrix.columns % simd::products().lanes == 0 &&
             rows < kRowsWorthCopying) {
    panels_ = {reinterpret_cast<const char*>(matrix.data), matrix.rows, matrix.columns, matrix.row_stride * 4};
  } else {
    if (const int64_t size = packed_size(matrix.rows, matrix.columns); packed_.size() < size) packed_ = Scratch(size);
    panels_ = pack(packed_.data(), matrix.data, matrix.rows, matrix.columns, matrix.row_stride, matrix.column_stride);
  }
}

void RightOperand::multiply(const Matrix& left, float* out, int64_t out_stride) const {
  if (panels_) {
    kernels::multiply(Rows::of(left.data, left.rows, left.row_stride), *panels_, {out, out_stride});
    return;
  }
  simd::rows().dots(out, out_stride, {left.data, left.rows, left.row_stride},
                    {matrix_.data, matrix_.columns, matrix_.column_stride}, matrix_.rows);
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
  PerThread<RightOperand> operands;
  const Grid grid{element_count(batch),         rows,       columns,
                  simd::products().panel_width, a.size(-1), RightOperand::kSetupRows};
  for_each_block(grid, [&, out = y.data_ptr<float>()](const Block& block) {
    RightOperand& right = operands.get();
    right.use(rights[block.matrix].with_columns(block.columns), block.rows.size());
    right.multiply(lefts[block.matrix].with_rows(block.rows),
                   out + (block.matrix * rows + block.rows.begin) * columns + block.columns.begin, columns);
  });
  return y;
}

}  // namespace rushlight::kernels
