// Small codes, packed side by side into bytes.
#include <ATen/Parallel.h>

#include <bit>

#include "ops/common.h"
#include "ops/families.h"
#include "ops/gguf.h"
#include "rushlight/memory.h"

namespace rushlight::ops {
namespace {

// Room for a group of up to 63 bits beside what is left of a byte.
using BitQueue = unsigned __int128;

// Runs `work(i)` for each i below `count`. Each call handles `size` elements.
template <class Work>
void for_each_in_parallel(int64_t count, int64_t size, const Work& work) {
  constexpr int64_t kElementsWorthAThread = 32768;
  at::parallel_for(0, count, ceil_div(kElementsWorthAThread, std::max<int64_t>(size, 1)),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t i = begin; i < end; ++i) work(i);
                   });
}

// Each group of codes is one number, whose digits they are. The numbers of a row follow each other as a stream of bits.
// Both go from the least significant end.
class Packing {
 public:
  explicit Packing(const Node& node) : axis_(node.attr<int64_t>("axis")) {
    const auto bits = node.optional_attr<int64_t>("bits");
    const auto radix = node.optional_attr<int64_t>("radix");
    const auto group_size = node.optional_attr<int64_t>("group_size");
    require(bits ? !radix && !group_size : radix && group_size, "it needs either bits, or both radix and group_size");
    require(!bits || (*bits >= 1 && *bits <= 8), "bits must be from 1 to 8");
    require(bits || (*radix >= 2 && *radix <= 256 && *group_size > 0),
            "radix must be from 2 to 256, and group_size positive");
    radix_ = bits ? uint64_t{1} << *bits : static_cast<uint64_t>(*radix);
    group_size_ = group_size.value_or(1);
    for (int64_t i = 0; i < group_size_; ++i) {
      require(numbers_ <= INT64_MAX / radix_, "radix to the power of group_size must fit in int64");
      numbers_ *= radix_;
    }
    width_ = static_cast<int>(std::bit_width(numbers_ - 1));
  }

  Tensor pack(const Tensor& x, at::ScalarType word) const {
    require(x.scalar_type() == at::kByte, "the codes must be uint8");
    const int64_t count = x.size(normalize_axis(axis_, x.dim()));
    return map_rows(x, word, words_for(count, word), [&](auto codes, auto bytes) { pack_row(codes, bytes); });
  }

  Tensor unpack(const Tensor& x, int64_t count) const {
    require(count >= 0, "count must not be negative");
    const int64_t words = words_for(count, x.scalar_type());
    require(x.size(normalize_axis(axis_, x.dim())) == words, "{} codes need {} words on axis {}", count, words, axis_);
    return map_rows(x, at::kByte, count, [&](auto bytes, auto codes) { unpack_row(bytes, codes); });
  }

 private:
  int64_t words_for(int64_t count, at::ScalarType word) const {
    require(word == at::kByte || word == at::kUInt32, "the packed words must be uint8 or uint32");
    return ceil_div(element_count({ceil_div(count, group_size_)}) * width_, bit_width(word));
  }

  // Replaces each row along the axis by one of `length` elements. `transform` is given the bytes of both.
  template <class Transform>
  Tensor map_rows(const Tensor& x, at::ScalarType dtype, int64_t length, const Transform& transform) const {
    const Tensor rows = x.movedim(axis_, -1).contiguous();
    Ints shape = rows.sizes().vec();
    shape.back() = length;
    const Tensor result = allocate(shape, dtype);
    const auto in_size = static_cast<size_t>(rows.size(-1)) * rows.itemsize();
    const auto out_size = static_cast<size_t>(length) * result.itemsize();
    const auto* in = static_cast<const uint8_t*>(rows.const_data_ptr());
    auto* out = static_cast<uint8_t*>(result.data_ptr());
    for_each_in_parallel(length == 0 ? 0 : result.numel() / length, length, [&](size_t row) {
      transform(std::span(in + row * in_size, in_size), std::span(out + row * out_size, out_size));
    });
    return result.movedim(-1, axis_);
  }

  void pack_row(std::span<const uint8_t> codes, std::span<uint8_t> bytes) const {
    BitQueue queue = 0;
    int queued = 0;
    auto code = codes.begin();
    for (uint8_t& byte : bytes) {
      for (; queued < 8; queued += width_) {
        uint64_t number = 0;
        for (uint64_t place = 1; place < numbers_ && code != codes.end(); place *= radix_, ++code) {
          require(*code < radix_, "the code {} is not below {}", *code, radix_);
          number += *code * place;
        }
        queue |= BitQueue{number} << queued;
      }
      byte = static_cast<uint8_t>(queue);
      queue >>= 8;
      queued -= 8;
    }
  }

  void unpack_row(std::span<const uint8_t> bytes, std::span<uint8_t> codes) const {
    BitQueue queue = 0;
    int queued = 0;
    auto byte = bytes.begin();
    for (auto code = codes.begin(); code != codes.end();) {
      for (; queued < width_; queued += 8) queue |= BitQueue{*byte++} << queued;
      uint64_t number = static_cast<uint64_t>(queue) & ((uint64_t{1} << width_) - 1);
      queue >>= width_;
      queued -= width_;
      require(number < numbers_, "a group has the value {}, which is not below {}", number, numbers_);
      for (int64_t digit = 1; digit < group_size_ && code != codes.end(); ++digit, number /= radix_)
        *code++ = static_cast<uint8_t>(number % radix_);
      if (code != codes.end()) *code++ = static_cast<uint8_t>(number);
    }
  }

  int64_t axis_;
  uint64_t radix_ = 0;
  int64_t group_size_ = 1;
  uint64_t numbers_ = 1;  // How many different groups there are.
  int width_ = 0;         // The bits of a group.
};

Kernel pack(const Node& node) {
  return [packing = Packing(node), word = dtype_attr(node, "output_type").value_or(at::kByte)](const Tensor& x) {
    return packing.pack(x, word);
  };
}

Kernel unpack(const Node& node) {
  return [packing = Packing(node)](const Tensor& x, int64_t count) { return packing.unpack(x, count); };
}

Kernel dequantize_packed(const Node& node) {
  const gguf::Format format = gguf::find_format(node.attr<std::string>("format"));
  const auto shape = node.attr<Ints>("shape");
  require(!shape.empty() && shape.back() % format.elements == 0, "the last axis of shape must be a multiple of {}",
          format.elements);
  const at::ScalarType dtype = dtype_attr(node, "output_dtype").value_or(at::kFloat);
  require(is_real(dtype), "output_dtype must be float16, bfloat16, float or double");
  return [=](const Tensor& x) {
    const int64_t blocks = element_count(shape) / format.elements;
    require(x.scalar_type() == at::kByte && x.dim() == 1 && x.numel() == blocks * format.bytes,
            "the input must be uint8[{}]", blocks * format.bytes);
    const Tensor bytes = x.contiguous();
    const Tensor y = allocate(shape);
    const auto* in = bytes.const_data_ptr<uint8_t>();
    auto* out = y.data_ptr<float>();
    for_each_in_parallel(blocks, format.elements, [&](int64_t block) {
      format.decode(in + block * format.bytes, out + block * format.elements);
    });
    return y.to(dtype);
  };
}

}  // namespace

void add_packing_ops(Registry& ops) {
  ops.add("DequantizePacked", 29, dequantize_packed).runs_on(Placement::kHost);
  ops.add("Pack", 29, pack).runs_on(Placement::kHost);
  ops.add("Unpack", 29, unpack).runs_on(Placement::kHost);
}

}  // namespace rushlight::ops
