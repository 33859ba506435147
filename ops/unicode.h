#pragma once

#include <re2/re2.h>

#include <memory>
#include <string>
#include <string_view>

namespace rushlight::ops {

/// Throws if the text is not valid UTF-8.
std::u32string decode_utf8(std::string_view encoded);
void append_utf8(std::string& encoded, char32_t character);

/// Throws if the pattern is not valid RE2 syntax.
std::shared_ptr<const RE2> compile_pattern(const std::string& pattern, bool longest_match = false);

}  // namespace rushlight::ops
