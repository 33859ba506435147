// Packs codes into the strips that kernels/simd/codes.h describes.
#include <cstring>

#include "kernels/product/codes.h"

namespace rushlight::kernels {
namespace {

using ZeroPoints = simd::CodeFormat::ZeroPoints;

// Moves every other code of a word to its upper half, by swapping ever larger groups of bits.
uint32_t with_even_codes_low(uint32_t word, int64_t bits) {
  const auto swap = [&](uint32_t mask, int distance) {
    const uint32_t differences = (word ^ word >> distance) & mask;
    word ^= differences | differences << distance;
  };
  if (bits <= 2) swap(0x0C0C0C0C, 2);
  if (bits <= 4) swap(0x00F000F0, 4);
  swap(0x0000FF00, 8);
  return word;
}

// A matrix of any type, as its bytes.
struct Cells {
  explicit Cells(const Tensor& matrix)
      : data(matrix.defined() ? static_cast<const uint8_t*>(matrix.const_data_ptr()) : nullptr),
        row_stride(data ? matrix.stride(0) * matrix.element_size() : 0),
        column_stride(data ? matrix.stride(1) * matrix.element_size() : 0) {}

  const uint8_t* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }

  const uint8_t* data;
  int64_t row_stride;
  int64_t column_stride;
};

class Packer {
 public:
  explicit Packer(const Codes& given)
      : given_(given), scales_(narrowest(given.scales)), zero_points_(given.zero_points) {
    format_ = {given.bits, given.block_size, scales_.scalar_type() == at::kHalf, ZeroPoints::kBytes};
    if (!zero_points_.defined() && (given.is_packed || given.is_signed)) format_.zero_points = ZeroPoints::kMiddle;
    if (zero_points_.defined() && zero_points_.is_floating_point()) {
      format_.zero_points = ZeroPoints::kFloats;
      zero_points_ = zero_points_.to(at::kFloat);
    }
  }

  const simd::CodeFormat& format() const { return format_; }

  // The lanes beyond the last column are left as they are.
  void write_strip(char* to, Interval columns) const {
    const Cells codes(given_.codes);
    const Cells scales(scales_);
    const Cells zero_points(zero_points_);
    const int64_t lanes = simd::products().lanes;
    const auto put_row = [&]<class T>(T /*type*/, const auto& value_at) {
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        const T value = value_at(column);
        std::memcpy(to + (column - columns.begin) * sizeof(T), &value, sizeof(T));
      }
      to += lanes * sizeof(T);
    };
    const auto copy_row = [&]<class T>(T type, const Cells& cells, int64_t row) {
      put_row(type, [&](int64_t column) { return *reinterpret_cast<const T*>(cells.at(row, column)); });
    };
    for (int64_t block = 0, blocks = scales_.size(0), words = format_.words(); block < blocks; ++block) {
      format_.has_half_scales ? copy_row(uint16_t{}, scales, block) : copy_row(float{}, scales, block);
      if (format_.zero_points == ZeroPoints::kFloats) copy_row(float{}, zero_points, block);
      if (format_.zero_points == ZeroPoints::kBytes)
        put_row(uint8_t{}, [&](int64_t column) { return zero_points.data ? code_at(zero_points, block, column) : 0; });
      for (int64_t word = block * words; word < (block + 1) * words; ++word)
        put_row(uint32_t{},
                [&](int64_t column) { return with_even_codes_low(word_at(codes, word, column), given_.bits); });
    }
  }

 private:
  // Scales that were made from 16-bit weights often fit in halves, even where the file holds floats.
  static Tensor narrowest(const Tensor& scales) {
    const Tensor halves = scales.to(at::kHalf);
    return halves.to(scales.scalar_type()).equal(scales) ? halves : scales.to(at::kFloat);
  }

  // A signed code is moved up by the middle one.
  uint32_t code_at(const Cells& cells, int64_t index, int64_t column) const {
    const int64_t bit = index * given_.bits;
    const uint32_t low_bits = given_.is_packed ? *cells.at(bit / 8, column) >> bit % 8 : *cells.at(index, column);
    return (low_bits + (given_.is_signed ? 1U << (given_.bits - 1) : 0)) & ((1U << given_.bits) - 1);
  }

  uint32_t word_at(const Cells& codes, int64_t index, int64_t column) const {
    uint32_t word = 0;
    if (given_.is_packed) {
      std::memcpy(&word, codes.at(index * simd::kWord, column), sizeof(word));
      return word;
    }
    const int64_t first = index * 32 / given_.bits;
    for (int64_t i = 0; i * given_.bits < 32 && first + i < given_.depth; ++i)
      word |= code_at(codes, first + i, column) << i * given_.bits;
    return word;
  }

  const Codes& given_;
  Tensor scales_;
  Tensor zero_points_;
  simd::CodeFormat format_;
};

}  // namespace

Packed pack_codes(const Codes& codes) {
  const Packer packer(codes);
  const int64_t blocks = codes.scales.size(0);
  const int64_t columns = codes.scales.size(1);
  const int64_t lanes = simd::products().lanes;
  const int64_t strip_bytes = blocks * packer.format().bytes() * lanes;
  const Tensor strips = allocate({ceil_div(columns, lanes), strip_bytes}, at::kByte);
  auto* data = static_cast<char*>(strips.data_ptr());
  std::fill_n(data + strips.numel() - strip_bytes, strip_bytes, 0);
  parallel_ranges(strips.size(0), strip_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip)
      packer.write_strip(data + strip * strip_bytes, {strip * lanes, std::min((strip + 1) * lanes, columns)});
  });
  return {{.data = data,
           .depth = blocks * codes.block_size,
           .columns = columns,
           .storage = simd::Storage::kCodes,
           .format = packer.format(),
           .allows_rounding = codes.allows_rounding},
          {strips}};
}

}  // namespace rushlight::kernels
