// Text and image files as inputs.
#pragma once

#include <string_view>

#include "rushlight/value.h"

namespace rushlight {

/// A string for each line of UTF-8 text, in the declared rank.
Value parse_lines(std::string_view content, const Type& declared);
/// The bytes themselves for a vector of uint8, and otherwise the pixels in the layout that the declared shape shows.
Value parse_image(std::string_view content, const Type& declared);

}  // namespace rushlight
