#include "kernels/conv/winograd.h"

#include <algorithm>
#include <array>

namespace rushlight::kernels {
namespace {

constexpr int64_t kTaps = 9;
constexpr int64_t kOutputSide = 4;
constexpr int64_t kInputSide = 6;
constexpr int64_t kPoints = kInputSide * kInputSide;
constexpr int64_t kTileRows = simd::ProductKernels::kTileRows;
// So many tiles make good use of one reading of the transformed weights.
constexpr int64_t kLeastBlock = 4 * kTileRows;

// With few tiles and many channels, reading transformed weights from memory takes longer than transforming them anew.
// The threads then divide the panels, so each must have one.
bool transforms_on_the_way(int64_t tiles, int64_t inputs, int64_t outputs) {
  constexpr int64_t kManyChannels = 192;
  return tiles <= kLeastBlock && inputs * outputs >= kManyChannels * kManyChannels &&
         outputs >= thread_count() * simd::products().panel_width;
}

// A panel of the weights, which holds nine matrices, one for each tap.
struct TapPanel {
  TapPanel(const Panels& taps, int64_t index)
      : column(index * simd::products().panel_width),
        columns(std::min(simd::products().panel_width, taps.columns - column)),
        tap_size(packed_size(taps.depth / kTaps, columns)),
        data(reinterpret_cast<const float*>(taps.panel_at(column))) {}

  int64_t column;
  int64_t columns;
  int64_t tap_size;
  const float* data;
};

// The transform treats all elements alike, so its 36 matrices come out packed.
Tensor transform_weights(const Panels& taps) {
  const int64_t inputs = taps.depth / kTaps;
  Tensor matrices = allocate({kPoints, packed_size(inputs, taps.columns)});
  share_work(ceil_div(taps.columns, simd::products().panel_width), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const TapPanel panel(taps, i);
      for (const int64_t half : {0, 1}) {
        simd::images().winograd_weights(matrices[half * kPoints / 2].data_ptr<float>() + panel.column * inputs,
                                        matrices.size(1), panel.data, panel.tap_size, panel.tap_size, half == 1);
      }
    }
  });
  return matrices;
}

// A block of tiles as a matrix for each point, with a row for each tile.
struct Planes {
  float* data;
  int64_t stride;

  // The padding keeps the planes from falling on the same cache sets.
  static int64_t stride_for(int64_t size) { return size + simd::kMaxLanes; }
  float* operator[](int64_t point) const { return data + point * stride; }
};

// Transforms a panel a piece at a time, which is multiplied while it is in cache.
void multiply_by_taps(Planes tiles, int64_t count, const Panels& taps, const TapPanel& panel, Planes products) {
  constexpr int64_t kDepth = 64;  // Half the points of such a piece of a panel take 288 KB.
  const int64_t inputs = taps.depth / kTaps;
  const int64_t width = packed_size(1, panel.columns);
  const Scratch weights(kPoints / 2 * Planes::stride_for(kDepth * width));
  const Planes piece{weights.data(), Planes::stride_for(kDepth * width)};
  for (int64_t first = 0; first < inputs; first += kDepth) {
    const int64_t depth = std::min(kDepth, inputs - first);
    const float* next = panel.data + (first + depth < inputs ? first + depth : taps.depth) * width;
    for (int64_t point = 0; point < kPoints; ++point) {
      if (point % (kPoints / 2) == 0) {
        simd::images().winograd_weights(piece.data, piece.stride, panel.data + first * width, panel.tap_size,
                                        depth * width, point > 0);
      }
      simd::products().multiply(simd::Storage::kFloats,
                                {
                                    .rows = count,
                                    .columns = panel.columns,
                                    .a = reinterpret_cast<const char*>(tiles[point] + first),
                                    .a_stride = inputs * 4,
                                    .segments = Rows::kWhole,
                                    .depth = depth,
                                    .b = reinterpret_cast<const char*>(piece[point % (kPoints / 2)]),
                                    .b_stride = width * 4,
                                    .c = products[point] + panel.column,
                                    .c_stride = taps.columns,
                                    .is_first = first == 0,
                                    // Each product loads a quarter of one tap of the next piece.
                                    .prefetch = next + point / 4 * panel.tap_size + point % 4 * kDepth * width / 4,
                                    .prefetch_bytes = kDepth * width,
                                });
    }
  }
}

// The tiles of one input and its output.
struct Tiling {
  const Tensors& sources;
  const Tensor& y;
  const Geometry& g;
  const simd::Epilogue& epilogue;
  const WinogradGuard& guard;
  Floats zeros;
  int64_t down = ceil_div(g.output[0], kOutputSide);
  int64_t across = ceil_div(g.output[1], kOutputSide);

  int64_t count() const { return y.size(0) * down * across; }

  struct Corner {
    int64_t image, row, column;
  };
  Corner corner(int64_t tile) const {
    return {tile / (down * across), tile / across % down * kOutputSide, tile % across * kOutputSide};
  }

  int64_t height_at(const Corner& at) const { return std::min(kOutputSide, g.output[0] - at.row); }
  int64_t width_at(const Corner& at) const { return std::min(kOutputSide, g.output[1] - at.column); }
  int64_t offset_at(const Corner& at) const {
    return ((at.image * g.output[0] + at.row) * g.output[1] + at.column) * y.sizes()[1];
  }

  using Parts = c10::SmallVector<WinogradGuard::Part, 2>;
  Parts parts_at(const Corner& at) const {
    const int64_t height = g.input[0];
    const int64_t width = g.input[1];
    const int64_t top = at.row - g.pads_begin[0];
    const int64_t left = at.column - g.pads_begin[1];
    const bool is_all_inside = top >= 0 && top + kInputSide <= height && left >= 0 && left + kInputSide <= width;
    Parts parts;
    parts.resize_for_overwrite(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) {
      const int64_t channels = parts[i].channels = sources[i].sizes()[1];
      const float* image =
          static_cast<const float*>(sources[i].const_data_ptr()) + at.image * height * width * channels;
      auto* pixel = parts[i].pixels.begin();
      for (int64_t row = top; row < top + kInputSide; ++row) {
        if (is_all_inside) {
          const float* first = image + (row * width + left) * channels;
#pragma GCC unroll 6
          for (int64_t column = 0; column < kInputSide; ++column) *pixel++ = first + column * channels;
          continue;
        }
        for (int64_t column = left; column < left + kInputSide; ++column) {
          const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
          *pixel++ = is_inside ? image + (row * width + column) * channels : zeros.data();
        }
      }
    }
    return parts;
  }

  // Returns whether the tile's outputs will be accurate enough.
  bool read(int64_t tile, float* planes, int64_t plane_stride) const {
    const Corner at = corner(tile);
    const Parts parts = parts_at(at);
    float energy = 0;
    for (int64_t first = 0; const WinogradGuard::Part& part : parts) {
      energy += simd::images().winograd_input(planes + first, plane_stride, part.pixels.data(), part.channels,
                                              guard.channel_weights() + first);
      first += part.channels;
    }
    return guard.accepts_tile(parts, energy, height_at(at), width_at(at));
  }

  // The 4x4 pixels of a tile, moved down and right by `shift`. Their addresses need not be valid.
  void prefetch(const Tensor& image, int64_t tile, int64_t shift) const {
    const Corner at = corner(tile);
    const at::IntArrayRef sizes = image.sizes();
    const auto first = reinterpret_cast<uintptr_t>(image.const_data_ptr());
    for (int64_t row = at.row + shift; row < at.row + shift + kOutputSide; ++row) {
      const int64_t begin = ((at.image * sizes[2] + row) * sizes[3] + at.column + shift) * sizes[1] * 4;
      for (int64_t byte = begin; byte < begin + kOutputSide * sizes[1] * 4; byte += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(first + static_cast<uintptr_t>(byte)), 0, 2);
      }
    }
  }

  // Returns whether all sums were finite. The transforms spread NaN and infinity over a tile.
  bool write(int64_t tile, const float* planes, int64_t plane_stride) const {
    const Corner at = corner(tile);
    const int64_t channels = y.sizes()[1];
    return simd::images().winograd_output(static_cast<float*>(y.data_ptr()) + offset_at(at), g.output[1] * channels,
                                          height_at(at), width_at(at), planes, plane_stride, channels,
                                          epilogue.at(offset_at(at), 0));
  }

  // Copies the tiles' pixels out, and multiplies their windows by the weights as they are.
  void write_directly(std::span<const int64_t> tiles, const Panels& taps) const {
    const int64_t inputs = taps.depth / kTaps;
    const int64_t line = kInputSide * inputs;
    const Scratch patches(std::ssize(tiles) * kInputSide * line);
    Ints windows;  // In bytes, as `Rows` takes them.
    Ints places;
    for (int64_t patch = 0; const int64_t tile : tiles) {
      const Corner at = corner(tile);
      const Parts parts = parts_at(at);
      float* next = patches.data() + patch;
      for (size_t pixel = 0; pixel < kPoints; ++pixel) {
        for (const WinogradGuard::Part& part : parts) next = std::copy_n(part.pixels[pixel], part.channels, next);
      }
      for (int64_t row = 0; row < height_at(at); ++row) {
        for (int64_t column = 0; column < width_at(at); ++column) {
          windows.push_back((patch + row * line + column * inputs) * 4);
          places.push_back(offset_at(at) + (row * g.output[1] + column) * taps.columns);
        }
      }
      patch += kInputSide * line;
    }
    const Scratch sums(std::ssize(places) * taps.columns);
    const std::array<int64_t, 3> window_rows{0, line * 4, 2 * line * 4};
    multiply({patches.data(), std::ssize(windows), 0, windows.data(), window_rows}, taps, {sums.data(), taps.columns});
    for (const float* next = sums.data(); const int64_t place : places) {
      float* out = static_cast<float*>(y.data_ptr()) + place;
      std::copy_n(std::exchange(next, next + taps.columns), taps.columns, out);
      simd::rows().finish(out, taps.columns, epilogue.at(place, 0));
    }
  }
};

// Takes blocks of tiles through the three steps: the input transform, a product for each point, the output transform.
class Pipeline {
 public:
  // `stored` are the transformed weights, or null if they are transformed on the way.
  Pipeline(const Tiling& tiling, const Panels& taps, const float* stored)
      : tiling_(tiling),
        taps_(taps),
        stored_(stored),
        inputs_(taps.depth / kTaps),
        outputs_(taps.columns),
        weight_bytes_(kPoints * packed_size(inputs_, outputs_) * simd::kWord),
        is_done_(static_cast<size_t>(tiling.count())) {}

  // Returns the tiles that it could not compute accurately.
  Ints run() {
    const int64_t tiles = tiling_.count();
    const int64_t threads = thread_count();
    // With many tiles each thread takes its own. With few, the threads share them and divide the weights.
    if (tiles >= kLeastBlock * threads) {
      share_work(tiles, std::min(largest_block(), tiles / threads),
                 [&](int64_t begin, int64_t end) { run_blocks({begin, end}, largest_block()); });
    } else {
      run_blocks({0, tiles}, largest_block() * threads);
    }
    Ints rest;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      if (!is_done(tile)) rest.push_back(tile);
    }
    return rest;
  }

 private:
  uint8_t& is_done(int64_t tile) { return is_done_[static_cast<size_t>(tile)]; }

  // As many tiles as stay in one core's cache between the steps. Weights that are far too large for it ask for more.
  int64_t largest_block() const {
    const int64_t fitting = level2_budget() / (kPoints * simd::kWord * (inputs_ + outputs_)) / kTileRows * kTileRows;
    return std::max(fitting, weight_bytes_ > 5 * level2_budget() ? 2 * kLeastBlock : kLeastBlock);
  }

  void run_blocks(Interval tiles, int64_t largest) {
    const int64_t block =
        std::min(round_up(ceil_div(tiles.size(), ceil_div(tiles.size(), largest)), kTileRows), tiles.size());
    const Scratch scratch(kPoints * (Planes::stride_for(block * inputs_) + Planes::stride_for(block * outputs_)));
    const Planes transformed{scratch.data(), Planes::stride_for(block * inputs_)};
    const Planes products{transformed[kPoints], Planes::stride_for(block * outputs_)};
    for (int64_t first = tiles.begin; first < tiles.end; first += block) {
      const int64_t count = std::min(block, tiles.end - first);
      share_work(count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          is_done(first + i) = tiling_.read(first + i, transformed.data + i * inputs_, transformed.stride);
      });
      if (std::count(&is_done(first), &is_done(first) + count, 0) == count) continue;
      stored_ ? multiply_by_stored(transformed, {first, first + count}, products)
              : multiply_on_the_way(transformed, count, products);
      share_work(count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
          is_done(first + i) =
              is_done(first + i) && tiling_.write(first + i, products.data + i * outputs_, products.stride);
      });
    }
  }

  void multiply_on_the_way(Planes transformed, int64_t count, Planes products) const {
    share_work(ceil_div(outputs_, simd::products().panel_width), 1, [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel)
        multiply_by_taps(transformed, count, taps_, TapPanel(taps_, panel), products);
    });
  }

  void multiply_by_stored(Planes transformed, Interval tiles, Planes products) const {
    const int64_t count = tiles.size();
    // Memory is idle during the products. If the image is not in cache, this block's outputs and the next one's inputs
    // are fetched now, a few with each point.
    const bool prefetches = thread_count() == 1 && std::cmp_greater(tiling_.y.nbytes(), 2 * level2_budget());
    for_each_block({kPoints, count, outputs_, simd::products().panel_width, inputs_}, [&](const Block& block) {
      const int64_t point = block.matrix;
      const Panels weights{.data = reinterpret_cast<const char*>(stored_) + point * (weight_bytes_ / kPoints),
                           .depth = inputs_,
                           .columns = outputs_,
                           .is_cold = weight_bytes_ > level2_budget()};
      multiply_block(Rows::of(transformed[point], count, inputs_), weights, {products[point], outputs_}, block);
      for (int64_t i = point * count / kPoints; prefetches && i < (point + 1) * count / kPoints; ++i) {
        tiling_.prefetch(tiling_.y, tiles.begin + i, 0);
        for (const Tensor& source : tiling_.sources) tiling_.prefetch(source, tiles.end + i, 1);
      }
    });
  }

  const Tiling& tiling_;
  const Panels& taps_;
  const float* stored_;
  int64_t inputs_;
  int64_t outputs_;
  int64_t weight_bytes_;          // Once they are transformed.
  std::vector<uint8_t> is_done_;  // Not bools, which threads could not write side by side.
};

// The outputs of a flat image must all be equal, or a normalization would blow up their differences. Each place in a
// tile rounds in its own way.
bool has_flat_image(const Tensors& sources) {
  for (int64_t image = 0; image < sources[0].size(0); ++image) {
    const auto is_flat = [&](const Tensor& source) {
      const int64_t size = source.numel() / source.size(0);
      const float* first = floats(source) + image * size;
      return std::equal(first + source.size(1), first + size, first);
    };
    if (std::ranges::all_of(sources, is_flat)) return true;
  }
  return false;
}

}  // namespace

bool Winograd::pays(const Geometry& g, int64_t batch, int64_t inputs, int64_t outputs) {
  // With fewer of either, the transforms cost more than the products save.
  constexpr int64_t kLeastChannels = 16;
  constexpr int64_t kLeastTiles = 9;
  if (g.kernel != Ints{3, 3} || g.strides != Ints{1, 1} || g.dilations != Ints{1, 1} ||
      std::min(inputs, outputs) < kLeastChannels)
    return false;
  const int64_t tiles = batch * ceil_div(g.output[0], kOutputSide) * ceil_div(g.output[1], kOutputSide);
  const bool are_tiles_half_used = 2 * batch * g.output[0] * g.output[1] >= tiles * kOutputSide * kOutputSide;
  return tiles >= kLeastTiles && are_tiles_half_used;
}

bool Winograd::operator()(Tensors sources, const Panels& taps, const Tensor& y, const Geometry& geometry,
                          const simd::Epilogue& epilogue) const {
  const WinogradGuard& guard = guard_.get([&] { return WinogradGuard(taps); });
  if (!guard.accepts_weights()) return false;
  for (Tensor& source : sources) source = to_channels_last(source);
  if (has_flat_image(sources)) return false;
  const int64_t inputs = taps.depth / kTaps;
  const Tiling tiling{sources, y, geometry, epilogue, guard, Floats(static_cast<size_t>(inputs))};
  const float* stored = transforms_on_the_way(tiling.count(), inputs, taps.columns)
                            ? nullptr
                            : floats(transformed_.get([&] { return transform_weights(taps); }));
  const Ints rest = Pipeline(tiling, taps, stored).run();
  constexpr int64_t kTilesAtOnce = 6;  // Their 96 windows are enough to pay for reading the weights.
  share_work(ceil_div(std::ssize(rest), kTilesAtOnce), 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kTilesAtOnce; first < end * kTilesAtOnce; first += kTilesAtOnce)
      tiling.write_directly({rest.begin() + first, rest.begin() + std::min(first + kTilesAtOnce, std::ssize(rest))},
                            taps);
  });
  return true;
}

}  // namespace rushlight::kernels
