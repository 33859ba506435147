#pragma once

#include <format>
#include <stdexcept>
#include <string_view>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

/// The only exception that leaves the library.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {
[[noreturn]] void throw_error(std::string_view pattern, std::format_args args);
}

/// Throws an Error unless the condition holds. The message is written as by `std::format`.
template <class... Args>
void require(bool condition, std::format_string<const Args&...> pattern, const Args&... args) {
  if (!condition) [[unlikely]] {
    detail::throw_error(pattern.get(), std::make_format_args(args...));
  }
}

}  // namespace RUSHLIGHT_API rushlight
