#include "kernels/product/blockwise.h"

namespace rushlight::kernels {
namespace {

// So many rows of an expanded panel fill a first-level cache of 32 KB.
constexpr int64_t kDepthAtOnce = 128;

}  // namespace

BlockwiseWeights::BlockwiseWeights(int64_t depth, int64_t bits, int64_t block_size, const Tensor& codes,
                                   const Tensor& scales, const Tensor& zero_points)
    : depth_(depth), bits_(bits), block_size_(block_size), codes_(codes), scales_(scales), zero_points_(zero_points) {}

void BlockwiseWeights::multiply(const Tensor& x, const Tensor& y, const simd::Epilogue& steps) const {
  const int64_t rows = x.numel() / depth_;
  const int64_t width = simd::products().panel_width;
  const std::array<const Panels*, 3> parts{&codes_.panels(), &scales_.panels(), &zero_points_.panels()};
  // Expanding a panel costs as much as 4 more rows, and 8 multiplications as much as moving a float.
  parallel_ranges(ceil_div(columns(), width), (rows + 4) * depth_ * width / 8, [&](int64_t begin, int64_t end) {
    const Tensor scratch = allocate({std::max(kDepthAtOnce, block_size_), width});
    for (int64_t panel = begin; panel < end; ++panel)
      multiply_panel(floats(x), rows, parts, panel * width, scratch.data_ptr<float>(), y.data_ptr<float>(), steps);
  });
}

void BlockwiseWeights::multiply_panel(const float* x, int64_t rows, const std::array<const Panels*, 3>& parts,
                                      int64_t column, float* scratch, float* y, const simd::Epilogue& steps) const {
  const int64_t columns = std::min(simd::products().panel_width, codes_.columns() - column);
  const int64_t width = packed_size(1, columns);
  const auto row_of = [&](size_t part, int64_t row) {
    return reinterpret_cast<const float*>(parts[part]->panel_at(column)) + row * width;
  };
  const int64_t words = block_size_ * bits_ / 32;
  const int64_t together = std::max<int64_t>(kDepthAtOnce / block_size_, 1);
  for (int64_t first = 0; first < scales_.depth(); first += together) {
    const int64_t last = std::min(first + together, scales_.depth());
    for (int64_t block = first; block < last; ++block) {
      simd::rows().expand_codes(scratch + (block - first) * block_size_ * width, row_of(0, block * words), words, width,
                                static_cast<int>(bits_), row_of(1, block), row_of(2, block));
    }
    const int64_t k = first * block_size_;
    simd::products().multiply_floats({.rows = rows,
                                      .columns = columns,
                                      .a = reinterpret_cast<const char*>(x + k),
                                      .a_stride = depth_ * 4,
                                      .segments = Rows::kWhole,
                                      .depth = std::min(last * block_size_, depth_) - k,
                                      .b = reinterpret_cast<const char*>(scratch),
                                      .b_stride = width * 4,
                                      .c = y + column,
                                      .c_stride = codes_.columns(),
                                      .is_first = first == 0,
                                      .is_last = last == scales_.depth(),
                                      .epilogue = steps.at(column, column)});
  }
}

}  // namespace rushlight::kernels
