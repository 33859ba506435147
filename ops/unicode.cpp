#include "ops/unicode.h"

#include <utf8proc.h>

#include <array>

#include "rushlight/error.h"

namespace rushlight::ops {

std::u32string decode_utf8(std::string_view encoded) {
  std::u32string characters;
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(encoded.data());
  for (utf8proc_ssize_t offset = 0; offset < std::ssize(encoded);) {
    utf8proc_int32_t character = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(bytes + offset, std::ssize(encoded) - offset, &character);
    require(length > 0, "the text is not valid UTF-8 at byte {}", offset);
    characters.push_back(static_cast<char32_t>(character));
    offset += length;
  }
  return characters;
}

void append_utf8(std::string& encoded, char32_t character) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  encoded.append(bytes.begin(),
                 bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data()));
}

std::shared_ptr<const RE2> compile_pattern(const std::string& pattern, bool longest_match) {
  RE2::Options options(RE2::Quiet);
  options.set_longest_match(longest_match);
  auto compiled = std::make_shared<const RE2>(pattern, options);
  require(compiled->ok(), "'{}' is not a valid pattern: {}", pattern, compiled->error());
  return compiled;
}

}  // namespace rushlight::ops
