// A few rows are multiplied as the codes are decoded. For more, a block of a panel is expanded once, and multiplied
// while it is in the first-level cache.
#include "kernels/product/codes.h"

namespace rushlight::kernels {
namespace {

// Up to here, decoding again for each few rows costs less than expanding.
constexpr int64_t kMostRowsToDecodeFor = 2 * simd::CodeKernels::kMostRows;
// In a longer block, the sum of int16 times 8-bit codes could overflow.
constexpr int64_t kLongestRoundedBlock = 256;

// The left operand as int16, and what each block of a row needs besides.
struct RoundedRows {
  Scratch integers;
  Scratch blocks;
};

class CodeProduct {
 public:
  CodeProduct(const Rows& a, const Panels& b, const Destination& c)
      : a_(static_cast<const float*>(a.data)),
        a_stride_(a.stride / simd::kWord),
        b_(b),
        c_(c),
        blocks_(b.depth / b.format.block_size) {}

  void decode(const Block& block) const {
    for (int64_t column = block.columns.begin; column < block.columns.end; column += lanes_) {
      for (int64_t row = block.rows.begin; row < block.rows.end; row += simd::CodeKernels::kMostRows) {
        kernels_.multiply(out(row, column), c_.stride, std::min(lanes_, b_.columns - column), a_ + row * a_stride_,
                          a_stride_, std::min(simd::CodeKernels::kMostRows, block.rows.end - row),
                          strip(column, {0, blocks_}));
      }
    }
    finish(block.rows, block.columns);
  }

  void expand(const Block& block) const {
    const int64_t together = blocks_at_once(sizeof(float));
    const Scratch panel(together * b_.format.block_size * width_);
    for_each_piece(block, together, [&](Interval rows, Interval columns, Interval blocks) {
      for (int64_t i = 0; i < columns.size(); i += lanes_)
        kernels_.expand(panel.data() + i, strip(columns.begin + i, blocks));
      simd::products().multiply(
          simd::Storage::kFloats,
          {.rows = rows.size(),
           .columns = columns.size(),
           .a = reinterpret_cast<const char*>(a_ + rows.begin * a_stride_ + blocks.begin * b_.format.block_size),
           .a_stride = a_stride_ * simd::kWord,
           .segments = Rows::kWhole,
           .depth = blocks.size() * b_.format.block_size,
           .b = panel.data<char>(),
           .b_stride = width_ * simd::kWord,
           .c = out(rows.begin, columns.begin),
           .c_stride = c_.stride,
           .is_first = blocks.begin == 0});
    });
  }

  // Nothing if some element is beyond what that form holds.
  std::optional<RoundedRows> round(int64_t rows) const {
    const RoundedRows rounded{Scratch(rows * b_.depth / 2),
                              Scratch(rows * blocks_ * int64_t{sizeof(simd::RoundedBlock)} / simd::kWord)};
    std::atomic<bool> fits = true;
    parallel_ranges(rows, 2 * b_.depth, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!kernels_.round_blocks(rounded.integers.data<int16_t>() + row * b_.depth,
                                   rounded.blocks.data<simd::RoundedBlock>() + row * blocks_, a_ + row * a_stride_,
                                   blocks_, b_.format.block_size))
          fits = false;
      }
    });
    return fits ? std::optional(rounded) : std::nullopt;
  }

  // For a left operand of one row.
  void decode_to_integers(const RoundedRows& a, const Block& block) const {
    const auto* integers = a.integers.data<int16_t>();
    const auto* blocks = a.blocks.data<simd::RoundedBlock>();
    for (int64_t column = block.columns.begin; column < block.columns.end; column += lanes_)
      kernels_.multiply_rounded(out(0, column), std::min(lanes_, b_.columns - column), integers, blocks,
                                strip(column, {0, blocks_}));
    finish(block.rows, block.columns);
  }

  // A processor multiplies twice as many int16 as floats in the same time.
  void expand_to_integers(const RoundedRows& a, const Block& block) const {
    const int64_t size = b_.format.block_size;
    const int64_t together = blocks_at_once(sizeof(int16_t));
    const Scratch panel(together * (size / 2 + 1) * width_);
    float* scales = panel.data() + together * size / 2 * width_;
    for_each_piece(block, together, [&](Interval rows, Interval columns, Interval blocks) {
      // The kernel reads a whole panel, so the last strip also fills what is beyond it.
      for (int64_t i = 0; i < width_; i += lanes_)
        kernels_.expand_pairs(panel.data<int32_t>() + i, scales + i,
                              strip(std::min(columns.begin + i, columns.end - 1), blocks));
      kernels_.multiply_pairs({.rows = rows.size(),
                               .columns = columns.size(),
                               .blocks = blocks.size(),
                               .block_size = size,
                               .a = a.integers.data<int16_t>() + rows.begin * b_.depth + blocks.begin * size,
                               .a_stride = b_.depth,
                               .a_blocks = a.blocks.data<simd::RoundedBlock>() + rows.begin * blocks_ + blocks.begin,
                               .a_block_stride = blocks_,
                               .b = panel.data<int32_t>(),
                               .b_scales = scales,
                               .c = out(rows.begin, columns.begin),
                               .c_stride = c_.stride,
                               .is_first = blocks.begin == 0});
    });
  }

 private:
  float* out(int64_t row, int64_t column) const { return static_cast<float*>(c_.data) + row * c_.stride + column; }

  // The strip that holds a column.
  simd::Strip strip(int64_t column, Interval blocks) const {
    return {b_.format, b_.data + (column / lanes_ * blocks_ + blocks.begin) * b_.format.bytes() * lanes_,
            blocks.size()};
  }

  // The most blocks of an expanded panel that fit in the first-level cache, evened out over the depth.
  int64_t blocks_at_once(int64_t element_bytes) const {
    const int64_t most = std::max<int64_t>(level1_budget() / (b_.format.block_size * width_ * element_bytes), 1);
    return ceil_div(blocks_, ceil_div(blocks_, most));
  }

  // Calls `multiply(rows, columns, blocks)` for pieces whose rows stay in the second-level cache, and finishes them.
  void for_each_piece(const Block& block, int64_t together,
                      c10::function_ref<void(Interval, Interval, Interval)> multiply) const {
    constexpr int64_t kRowsWorthExpanding = 128;
    const int64_t most = std::max(level2_budget() / (b_.depth * simd::kWord), kRowsWorthExpanding);
    const int64_t height = ceil_div(block.rows.size(), ceil_div(block.rows.size(), most));
    for (int64_t row = block.rows.begin; row < block.rows.end; row += height) {
      const Interval rows{row, std::min(row + height, block.rows.end)};
      for (int64_t column = block.columns.begin; column < block.columns.end; column += width_) {
        const Interval columns{column, std::min(column + width_, b_.columns)};
        for (int64_t first = 0; first < blocks_; first += together)
          multiply(rows, columns, {first, std::min(first + together, blocks_)});
        finish(rows, columns);
      }
    }
  }

  void finish(Interval rows, Interval columns) const {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      simd::rows().finish(out(row, columns.begin), columns.size(),
                          c_.epilogue.at(row * c_.stride + columns.begin, columns.begin));
  }

  const float* a_;
  int64_t a_stride_;
  const Panels& b_;
  const Destination& c_;
  int64_t blocks_;
  const simd::CodeKernels& kernels_ = simd::codes();
  int64_t lanes_ = simd::products().lanes;
  int64_t width_ = simd::products().panel_width;
};

}  // namespace

void multiply_codes(const Rows& a, const Panels& b, const Destination& c) {
  const CodeProduct product(a, b, c);
  Grid grid{.rows = a.count, .columns = b.columns, .column_step = simd::products().panel_width, .cost = b.depth};
  const bool has_whole_zero_points = b.format.zero_points != simd::CodeFormat::ZeroPoints::kFloats;
  const bool decodes = has_whole_zero_points && a.count <= kMostRowsToDecodeFor;
  // One row is decoded to floats as fast as memory delivers it only with vectors of the greatest width.
  const bool gains_by_rounding = !decodes || (a.count == 1 && simd::products().lanes < simd::kMaxLanes);
  const bool rounds =
      has_whole_zero_points && b.allows_rounding && b.format.block_size <= kLongestRoundedBlock && gains_by_rounding;
  const std::optional<RoundedRows> rounded = rounds ? product.round(a.count) : std::nullopt;
  if (decodes) grid.column_step = simd::products().lanes;
  for_each_block(grid, [&](const Block& block) {
    if (decodes) {
      rounded ? product.decode_to_integers(*rounded, block) : product.decode(block);
    } else {
      rounded ? product.expand_to_integers(*rounded, block) : product.expand(block);
    }
  });
}

}  // namespace rushlight::kernels
