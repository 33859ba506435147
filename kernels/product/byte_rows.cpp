#include "kernels/product/byte_rows.h"

namespace rushlight::kernels {
namespace {

using simd::kWord;
using simd::Storage;

// Fewer rows widen a panel sooner in registers than they would recode it in memory.
constexpr int64_t kRowsWorthRecoding = 4;
// An outlier takes about as long as small bytes save on so many words, beside pairs.
constexpr int64_t kWordsOfAnOutlier = 24;
// Two bytes of 0, as a Relu leaves them, are still small around this centre. The same holds for 255 at the other end.
constexpr int32_t kLeastCentre = 64;

}  // namespace

ByteRows::ByteRows(simd::PanelJob& job, int64_t depth, const simd::IntegerScaling& scaling)
    : depth_(depth), scaling_(scaling) {
  const bool recodes = kernels_.recodes_bytes && job.rows >= kRowsWorthRecoding;
  if (!recodes && !scaling.zero_points) return;
  const int64_t most_outliers = recodes ? job.rows * depth / kWordsOfAnOutlier + 1 : 0;
  lists_ = Scratch(2 * job.rows + 1 + most_outliers * int64_t{sizeof(simd::SmallRows::Outlier)} / kWord);
  auto* sums = lists_.data<int32_t>();
  job.row_sums = sums;
  if (recodes) {
    rows_ = Scratch(2 * (job.rows * depth + simd::kMaxLanes));
    panel_ = Scratch(2 * depth * kernels_.panel_width);
    small_rows_ = {rows_.data<int32_t>(), sums, sums + job.rows,
                   reinterpret_cast<simd::SmallRows::Outlier*>(sums + 2 * job.rows + 1), most_outliers};
    if (centre(job)) return;
  }
  if (scaling.zero_points) kernels_.sum_rows(sums, job);
  if (recodes) widen(job);
}

bool ByteRows::centre(simd::PanelJob& job) {
  const int32_t middle = std::clamp(scaling_.input_zero_point, kLeastCentre, UINT8_MAX - kLeastCentre);
  if (!kernels_.centre_rows(small_rows_, middle, job)) return false;
  storage_ = Storage::kSmallBytes;
  scaling_.input_zero_point -= middle;
  job.small_rows = &small_rows_;
  point_at_rows(job, 1);
  return true;
}

void ByteRows::widen(simd::PanelJob& job) {
  const int64_t distance = job.rows * depth_ + simd::kMaxLanes;
  kernels_.widen_rows(rows_.data<int32_t>(), distance, job);
  storage_ = Storage::kPairs;
  segments_[1] = distance * kWord;
  point_at_rows(job, 2);
}

void ByteRows::point_at_rows(simd::PanelJob& job, size_t segments) const {
  job.a = rows_.data<char>();
  job.a_stride = depth_ * kWord;
  job.a_offsets = nullptr;
  job.segments = std::span(segments_).first(segments);
  job.depth = depth_;
}

void ByteRows::multiply(simd::PanelJob& job, int64_t column) const {
  const simd::IntegerScaling scaling = scaling_.at(column);
  job.scaling = &scaling;
  if (storage_ != Storage::kBytes) {
    const auto recode = storage_ == Storage::kPairs ? kernels_.widen_panel : kernels_.flip_panel;
    recode(panel_.data<int32_t>(), job.b, depth_ * job.b_stride / kWord);
    job.prefetch = job.b + depth_ * job.b_stride;
    job.b = panel_.data<char>();
  }
  kernels_.multiply(storage_, job);
  job.scaling = nullptr;
}

}  // namespace rushlight::kernels
