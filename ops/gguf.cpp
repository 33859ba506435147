// Each format is a struct with the layout of one block, which gives its elements as floats. The order of the
// multiplications is part of the specification.
#include "ops/gguf.h"

#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "rushlight/error.h"

namespace rushlight::ops::gguf {
namespace {

using c10::Half;
template <size_t kSize>
using Bytes = std::array<uint8_t, kSize>;
template <size_t kSize>
using Words = std::array<uint16_t, kSize>;

// The codebooks of the IQ formats, row after row. The build takes them from ONNX's source package.
#include "gguf_codebooks.inc"

constexpr std::array<float, 16> kNonlinearLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                 1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of float4e2m1. The scales are halved instead, since the largest is beyond float.
constexpr std::array<float, 16> kDoubledFloat4{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

constexpr int field(uint32_t word, size_t first_bit, int width) {
  return static_cast<int>(word >> first_bit) & ((1 << width) - 1);
}

// The codes of `kWidth` bits. Each run of `kRun` bytes gives the lowest code of each byte, then the next of each, and
// so on.
template <int kWidth, size_t kRun, size_t kSize>
Bytes<kSize * 8 / kWidth> planes(const Bytes<kSize>& bytes) {
  Bytes<kSize * 8 / kWidth> codes;
  uint8_t* next = codes.data();
  for (size_t run = 0; run < kSize; run += kRun) {
    for (size_t bit = 0; bit < 8; bit += kWidth, next += kRun) {
      for (size_t i = 0; i < kRun; ++i) next[i] = static_cast<uint8_t>(field(bytes[run + i], bit, kWidth));
    }
  }
  return codes;
}

// Puts further bits above the `kWidth` that each code has.
template <int kWidth, size_t kSize>
Bytes<kSize> joined(Bytes<kSize> low, const Bytes<kSize>& high) {
  for (size_t i = 0; i < kSize; ++i) low[i] |= high[i] << kWidth;
  return low;
}

// A level says what number a code stands for.
template <int kZero>
float linear(int code) {
  return static_cast<float>(code - kZero);
}
float nonlinear(int code) { return kNonlinearLevels[code]; }
float doubled_float4(int code) { return kDoubledFloat4[code]; }

// The level of each code, times the scale of its group of `kGroup` codes.
template <auto kLevel, size_t kGroup, class Code, size_t kSize, class Scale>
std::array<float, kSize> scaled(const std::array<Code, kSize>& codes, const Scale& scale_of) {
  std::array<float, kSize> y;
  for (size_t group = 0; group < kSize / kGroup; ++group) {
    const float scale = scale_of(group);
    for (size_t i = 0; i < kGroup; ++i) y[group * kGroup + i] = scale * kLevel(codes[group * kGroup + i]);
  }
  return y;
}

template <auto kLevel, class Code, size_t kSize>
std::array<float, kSize> scaled(const std::array<Code, kSize>& codes, float scale) {
  return scaled<kLevel, kSize>(codes, [scale](size_t) { return scale; });
}

template <size_t kGroup, size_t kSize, class Offset>
std::array<float, kSize> shifted(std::array<float, kSize> y, const Offset& offset_of) {
  for (size_t group = 0; group < kSize / kGroup; ++group) {
    const float offset = offset_of(group);
    for (size_t i = 0; i < kGroup; ++i) y[group * kGroup + i] += offset;
  }
  return y;
}

float times(Half scale, int factor) { return float{scale} * static_cast<float>(factor); }

// Formats with one scale for the block.

struct OneBit {
  Half scale;
  Bytes<16> codes;
  auto decode() const {
    return scaled<[](int code) { return code == 1 ? 1.0F : -1.0F; }>(planes<1, 1>(codes), float{scale});
  }
};

struct TwoBits {
  Half scale;
  Bytes<16> codes;
  auto decode() const { return scaled<linear<1>>(planes<2, 1>(codes), float{scale}); }
};

struct FourBitCodes {
  Bytes<16> low;
  Bytes<32> unpacked() const { return planes<4, 16>(low); }
};

struct FiveBitCodes {
  Bytes<4> high;
  Bytes<16> low;
  Bytes<32> unpacked() const { return joined<4>(planes<4, 16>(low), planes<1, 1>(high)); }
};

template <class Codes, auto kLevel>
struct Symmetric {
  Half scale;
  Codes codes;
  auto decode() const { return scaled<kLevel>(codes.unpacked(), float{scale}); }
};

template <class Codes>
struct Affine {
  Half scale;
  Half offset;
  Codes codes;
  auto decode() const {
    return shifted<32>(scaled<linear<0>>(codes.unpacked(), float{scale}), [&](size_t) { return float{offset}; });
  }
};

struct EightBits {
  Half scale;
  std::array<int8_t, 32> codes;
  auto decode() const { return scaled<linear<0>>(codes, float{scale}); }
};

struct EightBitsWithSum {
  Half scale;
  Half unused_sum;
  std::array<int8_t, 32> codes;
  auto decode() const { return scaled<linear<0>>(codes, float{scale}); }
};

struct EightBitsK {
  float scale;
  std::array<int8_t, 256> codes;
  Words<16> unused_sums;
  auto decode() const { return scaled<linear<0>>(codes, scale); }
};

// A byte is a fraction of 256, whose first digits in base 3 are the codes.
struct DenseTernary {
  Bytes<32> first;
  Bytes<16> second;
  Bytes<4> third;
  Half scale;
  auto decode() const {
    Bytes<256> codes;
    uint8_t* next = codes.data();
    const auto take_digits = [&](auto fractions, int count) {
      for (int digit = 0; digit < count; ++digit) {
        for (uint8_t& fraction : fractions) {
          *next++ = static_cast<uint8_t>(fraction * 3 / 256);
          fraction = static_cast<uint8_t>(fraction * 3);
        }
      }
    };
    take_digits(first, 5);
    take_digits(second, 5);
    take_digits(third, 4);
    return scaled<linear<1>>(codes, float{scale});
  }
};

struct Ternary {
  Bytes<64> codes;
  Half scale;
  auto decode() const { return scaled<linear<1>>(planes<2, 32>(codes), float{scale}); }
};

struct MicroscaledFloat4 {
  uint8_t exponent;
  FourBitCodes codes;
  auto decode() const { return scaled<doubled_float4>(codes.unpacked(), std::ldexp(1.0F, exponent - 128)); }
};

// Formats with a scale for each group of codes.

struct NvidiaFloat4 {
  Bytes<4> scales;  // float8e4m3 without its sign, whose NaN stands for zero.
  Bytes<32> codes;
  auto decode() const {
    return scaled<doubled_float4, 16>(planes<4, 8>(codes), [&](size_t group) {
      if (scales[group] == 0x7F) return 0.0F;
      const int exponent = field(scales[group], 3, 4);
      const int steps = field(scales[group], 0, 3) + (exponent > 0 ? 8 : 0);
      return std::ldexp(static_cast<float>(steps), std::max(exponent, 1) - 11);
    });
  }
};

struct TwoBitsK {
  Bytes<16> factors;  // Of the scale in the low half, and of the minimum in the high one.
  Bytes<64> codes;
  Half scale;
  Half minimum;
  auto decode() const {
    return shifted<16>(
        scaled<linear<0>, 16>(planes<2, 32>(codes), [&](size_t group) { return times(scale, factors[group] & 15); }),
        [&](size_t group) { return -times(minimum, factors[group] >> 4); });
  }
};

struct ThreeBitsK {
  Bytes<32> high;
  Bytes<64> low;
  Bytes<8> low_factors;
  Bytes<4> high_factors;
  Half scale;
  auto decode() const {
    const auto factors = joined<4>(planes<4, 8>(low_factors), planes<2, 4>(high_factors));
    return scaled<linear<4>, 16>(joined<2>(planes<2, 32>(low), planes<1, 32>(high)),
                                 [&](size_t group) { return times(scale, factors[group] - 32); });
  }
};

// A scale and a minimum, and a factor of six bits for each of them in each of eight groups.
struct AffineGroups {
  Half scale;
  Half minimum;
  // The first four groups' factors, each with the two high bits of a later group's above it.
  Bytes<4> scale_factors;
  Bytes<4> minimum_factors;
  Bytes<4> later_low_bits;

  auto apply(const Bytes<256>& codes) const {
    const auto factor = [&](const Bytes<4>& factors, size_t first_low_bit, size_t group) {
      if (group < 4) return field(factors[group], 0, 6);
      return field(later_low_bits[group - 4], first_low_bit, 4) | field(factors[group - 4], 6, 2) << 4;
    };
    return shifted<32>(
        scaled<linear<0>, 32>(codes, [&](size_t group) { return times(scale, factor(scale_factors, 0, group)); }),
        [&](size_t group) { return -times(minimum, factor(minimum_factors, 4, group)); });
  }
};

struct FourBitsK {
  AffineGroups groups;
  Bytes<128> codes;
  auto decode() const { return groups.apply(planes<4, 32>(codes)); }
};

struct FiveBitsK {
  AffineGroups groups;
  Bytes<32> high;
  Bytes<128> low;
  auto decode() const { return groups.apply(joined<4>(planes<4, 32>(low), planes<1, 32>(high))); }
};

struct SixBitsK {
  Bytes<128> low;
  Bytes<64> high;
  std::array<int8_t, 16> factors;
  Half scale;
  auto decode() const {
    return scaled<linear<32>, 16>(joined<4>(planes<4, 64>(low), planes<2, 32>(high)),
                                  [&](size_t group) { return times(scale, factors[group]); });
  }
};

struct NonlinearGroups {
  Half scale;
  Bytes<2> high_factors;
  Bytes<4> low_factors;
  Bytes<128> codes;
  auto decode() const {
    const auto factors = joined<4>(planes<4, 1>(low_factors), planes<2, 1>(high_factors));
    return scaled<nonlinear, 32>(planes<4, 16>(codes), [&](size_t group) { return times(scale, factors[group] - 32); });
  }
};

// Formats whose 32 lanes of eight elements come from a codebook. Four lanes are a group.

using Row = std::array<float, 8>;

template <size_t kSize>
Row row_of(const std::array<int8_t, kSize>& codebook, size_t index) {
  Row row;
  std::copy_n(&codebook[index * 8], 8, row.begin());
  return row;
}

// For a codebook with rows of four.
template <size_t kSize>
Row two_rows_of(const std::array<int8_t, kSize>& codebook, size_t first, size_t second) {
  Row row;
  std::copy_n(&codebook[second * 4], 4, std::copy_n(&codebook[first * 4], 4, row.begin()));
  return row;
}

Row with_signs(Row row, unsigned signs) {
  for (size_t i = 0; i < row.size(); ++i) row[i] *= static_cast<float>(1 - 2 * field(signs, i, 1));
  return row;
}

// Seven signs are stored. The eighth makes the number of negative elements even.
Row with_even_signs(const Row& row, unsigned signs) { return with_signs(row, signs | (std::popcount(signs) & 1) << 7); }

Row nudged(Row row, bool down) {
  for (float& element : row) element += down ? -0.125F : 0.125F;
  return row;
}

float odd_multiple(Half scale, int factor) { return times(scale, 2 * factor + 1); }

struct Lane {
  float scale;
  Row row;
};

template <class LaneAt>
std::array<float, 256> lanes(const LaneAt& lane_at) {
  std::array<float, 256> y;
  for (size_t index = 0; index < 32; ++index) {
    const Lane lane = lane_at(index);
    for (size_t i = 0; i < 8; ++i) y[index * 8 + i] = lane.scale * lane.row[i];
  }
  return y;
}

// What a group shares in the smallest formats: seven signs for each lane, and then its scale's factor.
struct SignsAndFactor {
  Bytes<4> bytes;
  Lane lane(size_t index, float scale, const Row& row) const {
    const auto word = std::bit_cast<uint32_t>(bytes);
    return {scale * static_cast<float>(2 * field(word, 28, 4) + 1),
            with_even_signs(row, field(word, 7 * (index % 4), 7))};
  }
};

struct Iq2Xxs {
  struct Group {
    Bytes<4> rows;
    SignsAndFactor shared;
  };
  Half scale;
  std::array<Group, 8> groups;
  auto decode() const {
    return lanes([&](size_t i) {
      return groups[i / 4].shared.lane(i, float{scale} / 8, row_of(kIq2xxsGrid, groups[i / 4].rows[i % 4]));
    });
  }
};

struct Iq2Xs {
  Half scale;
  Words<32> rows_and_signs;
  Bytes<8> factors;
  auto decode() const {
    return lanes([&, of_pair = planes<4, 1>(factors)](size_t i) {
      const uint16_t word = rows_and_signs[i];
      return Lane{odd_multiple(scale, of_pair[i / 2]) / 8,
                  with_even_signs(row_of(kIq2xsGrid, field(word, 0, 9)), field(word, 9, 7))};
    });
  }
};

struct Iq2S {
  Half scale;
  Bytes<32> low_rows;
  Bytes<32> signs;
  Bytes<8> high_rows;
  Bytes<8> factors;
  auto decode() const {
    return lanes([&, high = planes<2, 1>(high_rows), of_pair = planes<4, 1>(factors)](size_t i) {
      return Lane{odd_multiple(scale, of_pair[i / 2]) / 8,
                  with_signs(row_of(kIq2sGrid, low_rows[i] | high[i] << 8), signs[i])};
    });
  }
};

struct Iq3Xxs {
  Half scale;
  Bytes<64> rows;
  std::array<SignsAndFactor, 8> groups;
  auto decode() const {
    return lanes([&](size_t i) {
      return groups[i / 4].lane(i, float{scale} / 4, two_rows_of(kIq3xxsGrid, rows[2 * i], rows[2 * i + 1]));
    });
  }
};

struct Iq3S {
  Half scale;
  Bytes<64> low_rows;
  Bytes<8> high_rows;
  Bytes<32> signs;
  Bytes<4> factors;
  auto decode() const {
    const auto row = [&, high = planes<1, 1>(high_rows)](size_t i) { return low_rows[i] | high[i] << 8; };
    return lanes([&, of_group = planes<4, 1>(factors)](size_t i) {
      return Lane{odd_multiple(scale, of_group[i / 4]),
                  with_signs(two_rows_of(kIq3sGrid, row(2 * i), row(2 * i + 1)), signs[i])};
    });
  }
};

struct Iq1S {
  Half scale;
  Bytes<32> low_rows;
  Words<8> groups;  // Three high bits for each lane's row, three of the factor, and the direction of the nudge.
  auto decode() const {
    return lanes([&](size_t i) {
      const uint16_t group = groups[i / 4];
      const Row row = row_of(kIq1sGrid, low_rows[i] | field(group, 3 * (i % 4), 3) << 8);
      return Lane{odd_multiple(scale, field(group, 12, 3)), nudged(row, field(group, 15, 1) == 1)};
    });
  }
};

struct Iq1M {
  Bytes<32> low_rows;
  Bytes<16> high_rows;  // For each lane, three high bits of its row and the direction of the nudge.
  Words<4> factors;     // Three bits for each of four pairs of lanes, and then four bits of the scale.
  auto decode() const {
    uint16_t scale_bits = 0;
    for (size_t i = 0; i < factors.size(); ++i) scale_bits |= field(factors[i], 12, 4) << (4 * i);
    return lanes([&, scale = Half(scale_bits, Half::from_bits()), high = planes<4, 1>(high_rows)](size_t i) {
      const Row row = row_of(kIq1sGrid, low_rows[i] | field(high[i], 0, 3) << 8);
      return Lane{odd_multiple(scale, field(factors[i / 8], 3 * (i / 2 % 4), 3)),
                  nudged(row, field(high[i], 3, 1) == 1)};
    });
  }
};

template <class Block>
constexpr Format format(std::string_view name) {
  return {name, std::tuple_size_v<decltype(Block{}.decode())>, sizeof(Block), [](const uint8_t* bytes, float* y) {
            Block block;
            std::memcpy(&block, bytes, sizeof(Block));  // The bytes may be unaligned.
            std::ranges::copy(block.decode(), y);
          }};
}

constexpr std::array kFormats{
    format<OneBit>("gguf:q1_0"),
    format<TwoBits>("gguf:q2_0"),
    format<Symmetric<FourBitCodes, linear<8>>>("gguf:q4_0"),
    format<Affine<FourBitCodes>>("gguf:q4_1"),
    format<Symmetric<FiveBitCodes, linear<16>>>("gguf:q5_0"),
    format<Affine<FiveBitCodes>>("gguf:q5_1"),
    format<EightBits>("gguf:q8_0"),
    format<EightBitsWithSum>("gguf:q8_1"),
    format<TwoBitsK>("gguf:q2_k"),
    format<ThreeBitsK>("gguf:q3_k"),
    format<FourBitsK>("gguf:q4_k"),
    format<FiveBitsK>("gguf:q5_k"),
    format<SixBitsK>("gguf:q6_k"),
    format<EightBitsK>("gguf:q8_k"),
    format<Iq1S>("gguf:iq1_s"),
    format<Iq1M>("gguf:iq1_m"),
    format<Iq2Xxs>("gguf:iq2_xxs"),
    format<Iq2Xs>("gguf:iq2_xs"),
    format<Iq2S>("gguf:iq2_s"),
    format<Iq3Xxs>("gguf:iq3_xxs"),
    format<Iq3S>("gguf:iq3_s"),
    format<Symmetric<FourBitCodes, nonlinear>>("gguf:iq4_nl"),
    format<NonlinearGroups>("gguf:iq4_xs"),
    format<DenseTernary>("gguf:tq1_0"),
    format<Ternary>("gguf:tq2_0"),
    format<MicroscaledFloat4>("gguf:mxfp4"),
    format<NvidiaFloat4>("gguf:nvfp4"),
};

}  // namespace

const Format& find_format(std::string_view name) {
  const auto* found = std::ranges::find(kFormats, name, &Format::name);
  require(found != kFormats.end(), "'{}' is not a known format", name);
  return *found;
}

}  // namespace rushlight::ops::gguf
