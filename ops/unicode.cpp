#include "ops/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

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

std::string change_case(std::string_view item, bool upper) {
  std::string changed;
  for (const char32_t character : decode_utf8(item)) {
    const auto code = static_cast<utf8proc_int32_t>(character);
    // utf8proc pairs the sharp s with its rare capital; Unicode's simple mapping leaves it as it is.
    append_utf8(changed, upper && character == U'ß'
                             ? character
                             : static_cast<char32_t>(upper ? utf8proc_toupper(code) : utf8proc_tolower(code)));
  }
  return changed;
}

Strings padded_rows(std::vector<Names> rows, Ints shape, const std::string& padding) {
  size_t width = 0;
  for (const Names& row : rows) width = std::max(width, row.size());
  element_count({std::ssize(rows), static_cast<int64_t>(width), int64_t{sizeof(std::string)} + std::ssize(padding)});
  Strings result{.shape = std::move(shape)};
  result.shape.push_back(static_cast<int64_t>(width));
  for (Names& row : rows) {
    row.resize(width, padding);
    std::ranges::move(row, std::back_inserter(result.items));
  }
  return result;
}

std::shared_ptr<const RE2> compile_pattern(const std::string& pattern, bool longest_match) {
  RE2::Options options(RE2::Quiet);
  options.set_longest_match(longest_match);
  auto compiled = std::make_shared<const RE2>(pattern, options);
  require(compiled->ok(), "'{}' is not a valid pattern: {}", pattern, compiled->error());
  return compiled;
}

}  // namespace rushlight::ops
