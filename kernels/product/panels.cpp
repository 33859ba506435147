#include "kernels/product/panels.h"

#include <algorithm>
#include <cstring>

namespace rushlight::kernels {
namespace {

using simd::kWord;

// A smaller row-major matrix is packed sooner into the block that the one before it gave up.
constexpr int64_t kRowsInPlaceFrom = int64_t{3} << 20;

// [depth, columns] of int8 as words that each hold four elements of a column.
Tensor as_words(const Tensor& integers) {
  const int64_t missing = round_up(integers.size(0), kWord) - integers.size(0);
  if (missing == 0 && integers.t().is_contiguous())
    return allocate(integers.t().sizes(), at::kChar).copy_(integers.t()).view(at::kFloat).t();
  const Tensor padded = (missing == 0 ? integers : at::constant_pad_nd(integers, {0, 0, 0, missing})).contiguous();
  const int64_t columns = padded.size(1);
  Tensor words = allocate({padded.size(0) / 4, columns});
  parallel_ranges(words.size(0), 2 * columns, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      const auto* from = static_cast<const uint8_t*>(padded.const_data_ptr()) + 4 * k * columns;
      auto* to = static_cast<uint32_t*>(words.data_ptr()) + k * columns;
#pragma omp simd
      for (int64_t n = 0; n < columns; ++n) {
        to[n] = uint32_t{from[n]} | uint32_t{from[columns + n]} << 8 | uint32_t{from[2 * columns + n]} << 16 |
                uint32_t{from[3 * columns + n]} << 24;
      }
    }
  });
  return words;
}

// One panel, whose rows are reordered from [channel, tap] to [tap, channel].
void pack_by_taps(float* destination, const Tensor& panel, int64_t taps) {
  constexpr int64_t kChannelsAtOnce = 32;  // Their source stays in cache for all taps.
  const int64_t channels = panel.size(0) / taps;
  const int64_t step = taps == 1 ? channels : kChannelsAtOnce;
  for (int64_t first = 0; first < channels; first += step) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      pack(destination + packed_size(tap * channels + first, panel.size(1)),
           floats(panel) + (first * taps + tap) * panel.stride(0), std::min(step, channels - first), panel.size(1),
           taps * panel.stride(0), panel.stride(1));
    }
  }
}

// Memory that was lent, as by at::from_blob, is not resizable.
bool is_disposable(const Tensor& tensor) { return is_unshared(tensor) && tensor.storage().resizable(); }

// The whole panels of a row-major matrix, within its own memory. The columns beyond them are lost.
void pack_rows_in_place(float* matrix, int64_t depth, int64_t columns) {
  const int64_t width = simd::products().panel_width;
  const int64_t panels = columns / width;
  for (int64_t k = 1; k < depth && columns % width != 0; ++k)
    std::memmove(matrix + k * panels * width, matrix + k * columns, static_cast<size_t>(panels * width * kWord));
  // Cells of one row of a panel go from [depth, panels] to [panels, depth], along the cycles of that permutation.
  const auto source_of = [&](int64_t cell) { return cell % depth * panels + cell / depth; };
  std::vector<bool> is_placed(static_cast<size_t>(depth * panels));
  Floats held(static_cast<size_t>(width));
  for (int64_t first = 0; first < depth * panels; ++first) {
    if (is_placed[static_cast<size_t>(first)]) continue;
    std::copy_n(matrix + first * width, width, held.data());
    for (int64_t cell = first, ahead = source_of(source_of(source_of(first))); !is_placed[static_cast<size_t>(cell)];) {
      ahead = source_of(ahead);
      for (int64_t i = 0; i < width; i += simd::kMaxLanes) __builtin_prefetch(matrix + ahead * width + i);
      const int64_t source = source_of(cell);
      std::memmove(matrix + cell * width, source == first ? held.data() : matrix + source * width, held.size() * kWord);
      is_placed[static_cast<size_t>(std::exchange(cell, source))] = true;
    }
  }
}

// How many of the first columns are packed where they lie. That is worth it only for most of them.
int64_t columns_in_place(const Tensor& words, int64_t taps) {
  const int64_t columns = words.size(1);
  const bool by_columns = words.stride(0) == 1 && words.stride(1) == words.size(0);
  const bool by_rows = words.stride(0) != 1 && words.is_contiguous() && taps == 1 && words.numel() >= kRowsInPlaceFrom;
  const int64_t width = simd::products().panel_width;
  const int64_t count = by_columns && packed_size(1, columns) == columns ? columns : columns / width * width;
  return (by_columns || by_rows) && count >= columns - columns / 8 ? count : 0;
}

// Fresh pages are most of the cost of a first run, so a matrix that is ours alone is packed where it lies.
Packed pack_words(const Tensor& words, int64_t taps, bool& is_overwritten) {
  const int64_t depth = words.size(0);
  const int64_t columns = words.size(1);
  const int64_t width = simd::products().panel_width;
  const int64_t in_place = is_disposable(words) ? columns_in_place(words, taps) : 0;
  const bool by_rows = in_place > 0 && words.stride(0) != 1;
  const Tensor fresh = allocate({packed_size(depth, columns - in_place)});
  is_overwritten = in_place > 0;
  auto* own = const_cast<float*>(floats(words));
  const int64_t first = by_rows ? in_place : 0;
  parallel_ranges(ceil_div(columns - first, width), depth * width, [&](int64_t begin, int64_t end) {
    for (int64_t column = first + begin * width; column < first + end * width; column += width) {
      const Tensor panel = words.slice(1, column, column + width);
      if (column < in_place) {
        pack_by_taps(own + column * depth, allocate({panel.size(1), depth}).t().copy_(panel), taps);
      } else {
        pack_by_taps(fresh.data_ptr<float>() + (column - in_place) * depth, panel, taps);
      }
    }
  });
  if (by_rows) pack_rows_in_place(own, depth, columns);
  return {{.data = reinterpret_cast<const char*>(own),
           .depth = depth,
           .columns = columns,
           .rest = reinterpret_cast<const char*>(floats(fresh)),
           .rest_from = in_place},
          {fresh, in_place > 0 ? words : Tensor{}}};
}

// Of either type of 16 bits.
Packed pack_narrow(const Tensor& matrix) {
  const int64_t depth = matrix.size(0);
  const int64_t columns = matrix.size(1);
  const int64_t panel_width = simd::products().panel_width;
  const Tensor packed = allocate({packed_size(depth, columns)}, at::kShort);
  parallel_ranges(ceil_div(columns, panel_width), depth * panel_width, [&](int64_t begin, int64_t end) {
    const int64_t depth_stride = matrix.stride(0);
    const int64_t column_stride = matrix.stride(1);
    for (int64_t first = begin * panel_width; first < end * panel_width; first += panel_width) {
      const int64_t used = std::min(panel_width, columns - first);
      const int64_t width = packed_size(1, used);
      const auto* from = static_cast<const int16_t*>(matrix.const_data_ptr()) + first * column_stride;
      int16_t* to = packed.data_ptr<int16_t>() + first * depth;
      for (int64_t k = 0; k < depth; ++k, from += depth_stride, to += width) {
        if (column_stride == 1) std::copy_n(from, used, to);
        for (int64_t n = 0; n < used && column_stride != 1; ++n) to[n] = from[n * column_stride];
        std::fill(to + used, to + width, 0);
      }
    }
  });
  return {{.data = static_cast<const char*>(packed.const_data_ptr()), .depth = depth, .columns = columns}, {packed}};
}

simd::Storage storage_of(at::ScalarType type) {
  switch (type) {
    case at::kHalf: return simd::Storage::kHalves;
    case at::kBFloat16: return simd::Storage::kBFloat16s;
    case at::kChar: return simd::Storage::kBytes;
    default: return simd::Storage::kFloats;
  }
}

}  // namespace

int64_t packed_size(int64_t depth, int64_t columns) { return depth * round_up(columns, simd::products().lanes); }

Panels pack(float* destination, const float* source, int64_t depth, int64_t columns, int64_t depth_stride,
            int64_t column_stride) {
  const simd::ProductKernels& kernels = simd::products();
  const Panels panels{reinterpret_cast<const char*>(destination), depth, columns};
  for (int64_t first = 0; first < columns; first += kernels.panel_width) {
    const int64_t used = std::min(kernels.panel_width, columns - first);
    const int64_t width = round_up(used, kernels.lanes);
    const float* from = source + first * column_stride;
    if (used < width) std::fill_n(destination, depth * width, 0.0F);
    if (column_stride == 1) {
      for (int64_t k = 0; k < depth; ++k)
        std::memcpy(destination + k * width, from + k * depth_stride, static_cast<size_t>(used * kWord));
    } else if (depth_stride == 1) {
      simd::rows().transpose(destination, width, from, column_stride, used, depth);
    } else {
      for (int64_t n = 0; n < used; ++n) {
        for (int64_t k = 0; k < depth; ++k) destination[k * width + n] = from[k * depth_stride + n * column_stride];
      }
    }
    destination += depth * width;
  }
  return panels;
}

Packed pack_matrix(const Tensor& matrix, int64_t taps, bool& is_overwritten) {
  const simd::Storage storage = storage_of(matrix.scalar_type());
  Packed packed = storage == simd::Storage::kFloats  ? pack_words(matrix, taps, is_overwritten)
                  : storage == simd::Storage::kBytes ? pack_words(as_words(matrix), 1, is_overwritten)
                                                     : pack_narrow(matrix);
  packed.panels.storage = storage;
  // Smaller weights arrive before a prefetch would matter.
  packed.panels.is_cold = std::cmp_greater_equal(matrix.nbytes(), 2 * level1_budget());
  return packed;
}

}  // namespace rushlight::kernels
