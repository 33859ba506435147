// The block formats of GGUF files, as the specification of DequantizePacked defines them.
#pragma once

#include <cstdint>
#include <string_view>

namespace rushlight::ops::gguf {

struct Format {
  std::string_view name;
  int64_t elements;  ///< In one block.
  int64_t bytes;
  void (*decode)(const uint8_t* block, float* y);
};

/// Takes a name such as "gguf:q4_0", and throws if there is no such format.
const Format& find_format(std::string_view name);

}  // namespace rushlight::ops::gguf
