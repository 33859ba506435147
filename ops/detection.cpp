// Operators on boxes and regions of interest.
#include <algorithm>
#include <cmath>

#include "ops/common.h"
#include "ops/families.h"
#include "rushlight/device.h"

namespace rushlight::ops {
namespace {

struct Box {
  float top, left, bottom, right;

  Box(const float* numbers, bool by_centre) {
    const float a = numbers[0];
    const float b = numbers[1];
    const float c = numbers[2];
    const float d = numbers[3];
    top = by_centre ? a - c / 2 : std::min(a, c);
    bottom = by_centre ? a + c / 2 : std::max(a, c);
    left = by_centre ? b - d / 2 : std::min(b, d);
    right = by_centre ? b + d / 2 : std::max(b, d);
  }

  float area() const { return (bottom - top) * (right - left); }

  float intersection_over_union(const Box& other) const {
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    const float width = std::min(right, other.right) - std::max(left, other.left);
    return height <= 0 || width <= 0 ? 0 : height * width / (area() + other.area() - height * width);
  }
};

Kernel non_max_suppression(const Node& node) {
  return [by_centre = node.flag("center_point_box")](const Tensor& boxes, const Tensor& scores,
                                                     std::optional<int64_t> most, std::optional<double> overlap,
                                                     std::optional<double> lowest_score) {
    require(boxes.dim() == 3 && scores.dim() == 3 && boxes.size(2) == 4 && boxes.size(0) == scores.size(0) &&
                boxes.size(1) == scores.size(2),
            "boxes must be [batch, n, 4], and scores [batch, classes, n]");
    const Tensor host_boxes = boxes.to(at::kCPU, at::kFloat).contiguous();
    const Tensor host_scores = scores.to(at::kCPU, at::kFloat).contiguous();
    const int64_t count = boxes.size(1);
    Ints selected;
    for (int64_t row = 0; row < scores.size(0) * scores.size(1); ++row) {
      const int64_t batch = row / scores.size(1);
      const float* score = host_scores.const_data_ptr<float>() + row * count;
      Ints candidates = axis_range(0, count);
      std::erase_if(candidates,
                    [&](int64_t i) { return std::isnan(score[i]) || (lowest_score && score[i] <= *lowest_score); });
      std::ranges::stable_sort(candidates, std::greater{}, [&](int64_t i) { return score[i]; });
      std::vector<Box> kept;
      for (const int64_t i : candidates) {
        if (std::ssize(kept) >= most.value_or(0)) break;
        const Box box(host_boxes.const_data_ptr<float>() + (batch * count + i) * 4, by_centre);
        if (std::ranges::any_of(
                kept, [&](const Box& other) { return box.intersection_over_union(other) > overlap.value_or(0); }))
          continue;
        kept.push_back(box);
        selected.insert(selected.end(), {batch, row % scores.size(1), i});
      }
    }
    return int_tensor(selected).view({std::ssize(selected) / 3, 3});
  };
}

// The bilinear taps of a region's bins along one axis, two for each sample.
struct BinTaps {
  Ints sources;
  Doubles weights;
  int64_t samples;

  BinTaps(double start, double length, int64_t bins, int64_t sampling_ratio, int64_t size) {
    const double bin = length / static_cast<double>(bins);
    require(std::abs(start) < 1e9 && std::abs(length) < 1e7, "a region is out of range");
    samples = sampling_ratio > 0 ? sampling_ratio
                                 : std::max<int64_t>(static_cast<int64_t>(std::ceil(static_cast<float>(bin))), 0);
    element_count({bins, samples, 4 * sizeof(double)});
    for (int64_t i = 0; i < bins * samples; ++i) {
      const double at = start + (static_cast<double>(i) + 0.5) * bin / static_cast<double>(samples);
      const double inside = at < -1 || at > static_cast<double>(size) ? 0 : 1;
      const double clamped = std::clamp(at, 0.0, static_cast<double>(size - 1));
      const auto low = static_cast<int64_t>(clamped);
      const double fraction = clamped - static_cast<double>(low);
      sources.insert(sources.end(), {low, std::min(low + 1, size - 1)});
      weights.insert(weights.end(), {inside * (1 - fraction), inside * fraction});
    }
  }

  Tensor weigh(const Tensor& x, int64_t axis) const {
    return x.index_select(axis, upload(int_tensor(sources), x.device())) *
           along_axis(upload(double_tensor(weights), x.options()), axis, x.dim());
  }
};

Kernel roi_align(const Node& node) {
  const bool half_pixel =
      node.opset >= 16 && node.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0;
  const auto height = node.attr<int64_t>("output_height");
  const auto width = node.attr<int64_t>("output_width");
  require(height > 0 && width > 0, "the output size must be positive");
  return [=, takes_max = node.choice("mode", {"avg", "max"}) == 1, ratio = node.attr<int64_t>("sampling_ratio"),
          scale = node.attr<float>("spatial_scale")](const Tensor& x, const Tensor& rois, const Tensor& batch_indices) {
    require(x.dim() == 4 && rois.sizes() == at::IntArrayRef({batch_indices.numel(), 4}),
            "X must have rank 4, and rois be [n, 4]");
    const Doubles corners = to_doubles(rois);
    const Ints images = to_ints(wrap_indices(batch_indices, x.size(0)));
    Tensor y = at::zeros({rois.size(0), x.size(1), height, width}, x.options());
    for (size_t i = 0; i < images.size() && x.numel() > 0; ++i) {
      const auto taps = [&](size_t first, int64_t bins, int64_t size) {
        const double length = (corners[4 * i + first + 2] - corners[4 * i + first]) * scale;
        return BinTaps(corners[4 * i + first] * scale - (half_pixel ? 0.5 : 0),
                       half_pixel ? length : std::max(length, 1.0), bins, ratio, size);
      };
      const BinTaps rows = taps(1, height, x.size(2));
      const BinTaps columns = taps(0, width, x.size(3));
      if (rows.samples == 0 || columns.samples == 0) continue;
      // In max mode the standard's tests take the largest weighted tap, not the largest interpolated sample.
      const auto pool = [&](const Tensor& image, const BinTaps& bins, int64_t axis) {
        const Tensor weighed = bins.weigh(image, axis).unflatten(axis, {-1, 2 * bins.samples});
        return takes_max ? weighed.amax(axis + 1) : weighed.sum(axis + 1) / bins.samples;
      };
      y[static_cast<int64_t>(i)].copy_(pool(pool(x[images[i]], rows, 1), columns, 2));
    }
    return y;
  };
}

Kernel max_roi_pool(const Node& node) {
  const auto bins = node.attr<Ints>("pooled_shape");
  require(bins.size() == 2 && bins[0] > 0 && bins[1] > 0, "pooled_shape must be two positive numbers");
  return [bins, scale = node.attr<float>("spatial_scale")](const Tensor& x, const Tensor& rois) {
    require(x.dim() == 4 && rois.dim() == 2 && rois.size(1) == 5, "X must have rank 4, and rois be [n, 5]");
    element_count({rois.size(0), x.size(1), bins[0], bins[1], sizeof(float)});
    Tensor y = at::zeros({rois.size(0), x.size(1), bins[0], bins[1]}, x.options());
    for (int64_t i = 0; i < rois.size(0); ++i) {
      const Doubles roi = to_doubles(rois[i]);
      require(std::ranges::all_of(roi, [&](double number) { return std::abs(number * scale) < 1e9; }),
              "a region is out of range");
      require(roi[0] >= 0 && roi[0] < static_cast<double>(x.size(0)), "batch index {} is out of range", roi[0]);
      const auto bin = [&](const Tensor& image, int64_t axis, size_t first, int64_t index, int64_t count) {
        const int64_t start = std::llround(static_cast<float>(roi[first]) * scale);
        const int64_t length =
            std::max<int64_t>(std::llround(static_cast<float>(roi[first + 2]) * scale) - start + 1, 1);
        return image.slice(axis, std::max<int64_t>(start + index * length / count, 0),
                           std::max<int64_t>(start + ceil_div((index + 1) * length, count), 0));
      };
      for (int64_t row = 0; row < bins[0]; ++row) {
        for (int64_t column = 0; column < bins[1]; ++column) {
          const Tensor region = bin(bin(x[static_cast<int64_t>(roi[0])], 1, 2, row, bins[0]), 2, 1, column, bins[1]);
          if (region.numel() > 0) y[i].select(1, row).select(1, column).copy_(region.amax({1, 2}));
        }
      }
    }
    return y;
  };
}

}  // namespace

void add_detection_ops(Registry& ops) {
  ops.add("MaxRoiPool", 1, max_roi_pool);
  ops.add("NonMaxSuppression", 10, non_max_suppression).depends_on(Dependence::kInputValues).runs_on(Placement::kHost);
  ops.add("RoiAlign", 10, roi_align).carry(Carry::kHalfAsFloat);
}

}  // namespace rushlight::ops
