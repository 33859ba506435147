// Values for people to read.
#pragma once

#include <string>
#include <string_view>

#include "rushlight/value.h"

namespace RUSHLIGHT_API rushlight {

/// The first and last elements along each axis, as nested lists on one line.
std::string preview(const Value& value);
/// "min 0 max 1 nan 0" for a numeric tensor with elements; otherwise empty.
std::string statistics(const Value& value);
/// The indices, such as "[1,0]", of an element that is counted in row-major order.
std::string position_of(int64_t flat, at::IntArrayRef shape);
/// Escapes control characters, which a name from a model could otherwise send to the terminal.
std::string printable(std::string_view raw);

}  // namespace RUSHLIGHT_API rushlight
