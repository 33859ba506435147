#include "kernels/product/product.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace rushlight::kernels {
namespace {

constexpr int64_t kWord = 4;
constexpr int64_t kTileRows = simd::ProductKernels::kTileRows;
// The most terms that are summed in one go. Longer sums round more, and are no faster.
constexpr int64_t kBlockDepth = 256;
// A block of rows shares the second-level cache with a block of a panel.
constexpr int64_t kRowBlockBytes = int64_t{400} << 10;
constexpr int64_t kColdFromBytes = int64_t{64} << 10;
constexpr int64_t kProductsWorthThreads = 200'000;
// A smaller row-major matrix is packed sooner into the block that the one before it gave up.
constexpr int64_t kRowsInPlaceFrom = int64_t{3} << 20;

int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// [depth, columns] of int8 as words that each hold four elements of a column.
Tensor as_words(const Tensor& integers) {
  const int64_t missing = -integers.size(0) & 3;
  const Tensor padded = (missing == 0 ? integers : at::constant_pad_nd(integers, {0, 0, 0, missing})).contiguous();
  const int64_t columns = padded.size(1);
  Tensor words = allocate({padded.size(0) / 4, columns});
  at::parallel_for(0, words.size(0), 16, [&](int64_t begin, int64_t end) {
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

class Product {
 public:
  Product(const Rows& a, const Panels& b, const Destination& c)
      : a_(a),
        b_(b),
        c_(c),
        kernels_(simd::products()),
        segment_depth_(a.segments.size() == 1 ? b.depth : b.depth / std::ssize(a.segments)) {}

  int64_t panel_count() const { return ceil_div(b_.columns, kernels_.panel_width); }

  void run(int64_t first_row, int64_t last_row, int64_t first_panel, int64_t last_panel) const {
    const int64_t rows = last_row - first_row;
    const int64_t row_bytes = (b_.depth + kernels_.panel_width) * kWord;
    const int64_t block = rows * row_bytes <= kRowBlockBytes || b_.columns > 2 * rows
                              ? rows
                              : round_up(ceil_div(rows, ceil_div(rows * row_bytes, block_bytes())), kTileRows);
    for (int64_t row = first_row; row < last_row; row += block) {
      for (int64_t i = first_panel; i < last_panel; ++i) {
        run_panel(row, std::min(block, last_row - row), c_.backwards ? first_panel + last_panel - 1 - i : i);
      }
    }
  }

 private:
  // Small weights stay in cache, so the rows can go in short blocks, whose output is then written in order.
  int64_t block_bytes() const {
    return b_.depth * b_.columns * kWord <= kRowBlockBytes ? kRowBlockBytes / 16 : kRowBlockBytes;
  }

  void run_panel(int64_t row, int64_t rows, int64_t panel) const {
    const int64_t column = panel * kernels_.panel_width;
    const int64_t columns = std::min(kernels_.panel_width, b_.columns - column);
    const auto* first = static_cast<const char*>(a_.data) + (a_.offsets ? 0 : row * a_.stride);
    simd::PanelJob job{
        .rows = rows,
        .columns = columns,
        .a = first,
        .a_stride = a_.stride,
        .a_offsets = a_.offsets ? a_.offsets + row : nullptr,
        .segments = a_.segments,
        .depth = segment_depth_,
        .b = b_.row_stride == 0 ? b_.panel_at(column) : b_.data + column * kWord,
        .b_stride = b_.row_stride == 0 ? ((columns + kernels_.lanes - 1) & -kernels_.lanes) * kWord : b_.row_stride,
        .c = c_.data + row * c_.stride + column,
        .c_stride = c_.stride,
        .epilogue = c_.epilogue.at(row * c_.stride + column, column),
    };
    job.prefetch_bytes = b_.is_cold ? b_.depth * job.b_stride : 0;
    if (b_.is_integer) {
      const simd::Dequantization& by = c_.dequantization;
      job.dequantization = {by.offsets + column, by.zero_points ? by.zero_points + column : nullptr,
                            by.zero_points ? by.row_sums + row : nullptr, by.scales + column};
      kernels_.multiply_integers(job);
    } else if (b_.depth <= kBlockDepth) {
      kernels_.multiply_floats(job);
    } else {
      run_in_blocks(job);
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
        kernels_.multiply_floats(job);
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

struct Weights::State {
  Tensor source;
  int64_t taps;
  Tensor reused;  // The source's memory, if panels were packed into it.
  Tensor fresh;   // The other panels.
  bool is_overwritten = false;
  Lazy<Panels> panels;

  // The matrices that are not packed yet, by where and how they lie in memory.
  using Key = std::tuple<const void*, at::ScalarType, Ints, Ints, int64_t>;
  static Key key_of(const Tensor& matrix, int64_t taps) {
    return {matrix.const_data_ptr(), matrix.scalar_type(), matrix.sizes().vec(), matrix.strides().vec(), taps};
  }
  static inline std::mutex waiting_mutex;
  static inline auto& waiting = *new std::map<Key, std::weak_ptr<State>>;

  State(Tensor matrix, int64_t tap_count) : source(std::move(matrix)), taps(tap_count) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { stop_waiting(); }

  void stop_waiting() const {
    const std::scoped_lock lock(waiting_mutex);
    if (source.defined()) waiting.erase(key_of(source, taps));
  }

  // Fresh pages are most of the cost of a first run, so a matrix that is ours alone is packed where it lies.
  Panels pack_source() {
    const bool is_integer = source.scalar_type() == at::kChar;
    const Tensor converted = is_integer ? as_words(source) : Tensor{};
    const Tensor& words = is_integer ? converted : source;
    const int64_t depth = words.size(0);
    const int64_t columns = words.size(1);
    const int64_t width = simd::products().panel_width;
    const bool by_columns = words.stride(0) == 1 && words.stride(1) == depth;
    const bool by_rows = !by_columns && words.is_contiguous() && taps == 1 && words.numel() >= kRowsInPlaceFrom;
    int64_t in_place = by_columns && packed_size(1, columns) == columns ? columns : columns / width * width;
    if (!(by_columns || by_rows) || !is_disposable(words) || in_place < columns - columns / 8) in_place = 0;

    fresh = allocate({packed_size(depth, columns - in_place)});
    require(!std::exchange(is_overwritten, in_place > 0), "an earlier run ran out of memory while packing the weights");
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
    if (by_rows && in_place > 0) pack_rows_in_place(own, depth, columns);
    if (in_place > 0) reused = words;
    stop_waiting();
    source.reset();
    return {.data = reinterpret_cast<const char*>(floats(reused)),
            .depth = depth,
            .columns = columns,
            .is_integer = is_integer,
            .is_cold = packed_size(depth, columns) * kWord >= kColdFromBytes,
            .rest = reinterpret_cast<const char*>(floats(fresh)),
            .rest_from = in_place};
  }
};

Weights::Weights(const Tensor& matrix, int64_t taps) : depth_(matrix.size(0)), columns_(matrix.size(1)) {
  const std::scoped_lock lock(State::waiting_mutex);
  std::weak_ptr<State>& shared = State::waiting[State::key_of(matrix, taps)];
  state_ = shared.lock();
  if (!state_) shared = state_ = std::make_shared<State>(matrix, taps);
}

const Panels& Weights::panels() const {
  return state_->panels.get([&] { return state_->pack_source(); });
}

void multiply(const Rows& a, const Panels& b, const Destination& c) {
  if (a.count == 0) return;
  const Product product(a, b, c);
  const int64_t panels = product.panel_count();
  if (std::max<int64_t>(a.count, 2) * b.depth * b.columns < kProductsWorthThreads || at::in_parallel_region()) {
    product.run(0, a.count, 0, panels);
    return;
  }
  // Each thread reads all of one operand and part of the other, so the larger one is divided.
  const int64_t tiles = ceil_div(a.count, kTileRows);
  if (a.count >= b.columns || (b.columns % simd::products().panel_width != 0 && panels < 8 && tiles >= 8)) {
    const int64_t grain = std::max(ceil_div(kProductsWorthThreads, kTileRows * b.depth * b.columns),
                                   std::min<int64_t>(tiles / 8, b.is_cold ? 8 : 2));
    share_work(tiles, std::max<int64_t>(std::min(grain, tiles / 2), 1), [&](int64_t begin, int64_t end) {
      product.run(begin * a.count / tiles, end * a.count / tiles, 0, panels);
    });
    return;
  }
  // A panel is cut across its rows too where there are few panels, or each is much work.
  const int64_t threads = at::get_num_threads();
  const int64_t parts =
      panels < 8 * threads && (panels % threads != 0 || tiles >= 8 * threads) ? std::min(tiles, threads) : 1;
  const auto row_of = [&](int64_t part) { return std::min(part * tiles / parts * kTileRows, a.count); };
  share_work(panels * parts, 1, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t panel = begin / parts;
      const int64_t whole_panels = begin % parts == 0 ? (end - begin) / parts : 0;
      const int64_t last_part = std::min(end - panel * parts, parts);
      product.run(row_of(begin % parts), row_of(last_part), panel, panel + std::max<int64_t>(whole_panels, 1));
      begin = whole_panels > 0 ? begin + whole_panels * parts : panel * parts + last_part;
    }
  });
}

}  // namespace rushlight::kernels
