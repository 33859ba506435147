#include "kernels/product/product.h"

#include <algorithm>

#include "kernels/product/byte_rows.h"
#include "kernels/product/codes.h"

namespace rushlight::kernels {
namespace {

using simd::kWord;
using simd::Storage;

constexpr int64_t kTileRows = simd::ProductKernels::kTileRows;
// The most floats that are summed in one go. Longer sums round more, and are no faster.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kLargestLoneMatrix = 128 * 128;

class Product {
 public:
  Product(const Rows& a, const Panels& b, const Destination& c)
      : a_(a),
        b_(b),
        c_(c),
        kernels_(simd::products()),
        segment_depth_(a.segments.size() == 1 ? b.depth : b.depth / std::ssize(a.segments)) {}

  void run(Interval rows, Interval columns) const {
    const int64_t height = rows_at_once(rows.size());
    const int64_t width = kernels_.panel_width;
    for (int64_t row = rows.begin; row < rows.end; row += height) {
      simd::PanelJob job = job_for(row, std::min(height, rows.end - row));
      if (b_.storage == Storage::kBytes) {
        run_bytes(job, row, columns);
        continue;
      }
      for (int64_t done = 0; done < columns.size(); done += width) {
        aim(job, row, c_.backwards ? round_up(columns.end, width) - width - done : columns.begin + done);
        b_.depth <= kBlockDepth ? kernels_.multiply(b_.storage, job) : run_in_blocks(job);
      }
    }
  }

 private:
  // Rows that meet one panel after the other should stay in the second-level cache. But each such block reads all the
  // weights again, which does not pay where those are much the larger operand.
  int64_t rows_at_once(int64_t rows) const {
    if (rows <= kTileRows) return rows;
    if (b_.storage == Storage::kBytes && kernels_.recodes_bytes) {
      // Each block recodes all the panels again, which takes as long as multiplying a few rows.
      constexpr int64_t kLeastRows = 48;
      const int64_t most = std::max(level2_budget() / (b_.depth * kWord + b_.columns), kLeastRows);
      return ceil_div(rows, std::max<int64_t>(rows / most, 1));
    }
    if (b_.columns > 2 * rows) return rows;
    const int64_t bytes = rows * (b_.depth + kernels_.panel_width) * kWord;
    if (bytes <= level2_budget()) return rows;
    // Small weights stay in cache, so the rows can go in short blocks, whose output is then written in order.
    const bool are_weights_small = b_.depth * b_.columns * simd::bytes_of(b_.storage) <= level2_budget();
    const int64_t blocks = ceil_div(bytes, are_weights_small ? level1_budget() * 3 / 4 : level2_budget());
    return round_up(ceil_div(rows, blocks), kTileRows);
  }

  simd::PanelJob job_for(int64_t row, int64_t rows) const {
    return {.rows = rows,
            .a = static_cast<const char*>(a_.data) + (a_.offsets ? 0 : row * a_.stride),
            .a_stride = a_.stride,
            .a_offsets = a_.offsets ? a_.offsets + row : nullptr,
            .segments = a_.segments,
            .depth = segment_depth_,
            .c_stride = c_.stride,
            .output = c_.type};
  }

  // Points the job at a panel, and at its part of the output.
  void aim(simd::PanelJob& job, int64_t row, int64_t column) const {
    const int64_t element = row * c_.stride + column;
    job.columns = std::min(kernels_.panel_width, b_.columns - column);
    job.b = b_.row_stride == 0 ? b_.panel_at(column) : b_.data + column * kWord;
    // The number of lanes is a power of two, and a division would be felt in the smallest products.
    const int64_t packed_width = (job.columns + kernels_.lanes - 1) & -kernels_.lanes;
    job.b_stride = b_.row_stride == 0 ? packed_width * simd::bytes_of(b_.storage) : b_.row_stride;
    job.c = static_cast<char*>(c_.data) + element * simd::bytes_of(c_.type);
    job.epilogue = c_.epilogue.at(element, column);
    job.prefetch_bytes = b_.is_cold ? b_.depth * job.b_stride : 0;
  }

  void run_bytes(simd::PanelJob job, int64_t row, Interval columns) const {
    const ByteRows rows(job, b_.depth, *c_.scaling);
    for (int64_t column = columns.begin; column < columns.end; column += kernels_.panel_width) {
      aim(job, row, column);
      rows.multiply(job, column);
    }
  }

  // A block is several whole segments, or a piece of one.
  void run_in_blocks(simd::PanelJob job) const {
    const char* rows = job.a;
    const size_t together = static_cast<size_t>(std::max<int64_t>(kBlockDepth / segment_depth_, 1));
    const int64_t piece = ceil_div(segment_depth_, ceil_div(segment_depth_, kBlockDepth));
    for (size_t segment = 0; segment < a_.segments.size(); segment += together) {
      job.segments = a_.segments.subspan(segment, std::min(together, a_.segments.size() - segment));
      for (int64_t k = 0; k < segment_depth_; k += piece) {
        job.a = rows + k * kWord;
        job.depth = std::min(piece, segment_depth_ - k);
        job.is_last = segment + together >= a_.segments.size() && k + piece >= segment_depth_;
        const int64_t bytes = job.depth * std::ssize(job.segments) * job.b_stride;
        job.prefetch_bytes = b_.is_cold ? bytes : 0;
        kernels_.multiply(b_.storage, job);
        job.b += bytes;
        job.is_first = false;
      }
    }
  }

  const Rows& a_;
  const Panels& b_;
  const Destination& c_;
  const simd::ProductKernels& kernels_;
  int64_t segment_depth_;
};

}  // namespace

void multiply_block(const Rows& a, const Panels& b, const Destination& c, const Block& block) {
  Product(a, b, c).run(block.rows, block.columns);
}

void multiply(const Rows& a, const Panels& b, const Destination& c) {
  if (a.count == 0) return;
  if (b.storage == Storage::kCodes) {
    multiply_codes(a, b, c);
    return;
  }
  const Product product(a, b, c);
  // The products of a compiled loop are so small that even asking the tiler would be felt.
  if (a.count <= kTileRows && b.depth * b.columns <= kLargestLoneMatrix) {
    product.run({0, a.count}, {0, b.columns});
    return;
  }
  for_each_block({.rows = a.count, .columns = b.columns, .column_step = simd::products().panel_width, .cost = b.depth},
                 [&](const Block& block) { product.run(block.rows, block.columns); });
}

}  // namespace rushlight::kernels
