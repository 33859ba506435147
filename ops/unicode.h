#pragma once

#include <re2/re2.h>

#include <memory>
#include <string>
#include <string_view>

#include "rushlight/value.h"

namespace rushlight::ops {

/// Throws if the text is not valid UTF-8.
std::u32string decode_utf8(std::string_view encoded);
void append_utf8(std::string& encoded, char32_t character);
/// By Unicode's simple mappings.
std::string change_case(std::string_view item, bool upper);

/// A row for each element of `shape`, along a new last axis that is as long as the longest.
Strings padded_rows(std::vector<Names> rows, Ints shape, const std::string& padding);

/// Throws if the pattern is not valid RE2 syntax.
std::shared_ptr<const RE2> compile_pattern(const std::string& pattern, bool longest_match = false);

}  // namespace rushlight::ops
