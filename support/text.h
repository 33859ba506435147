// Writing messages. Every folder may include this, and it is no part of the public API.
#pragma once

#include <absl/strings/str_join.h>

#include <exception>
#include <string>

#include "rushlight/error.h"

namespace RUSHLIGHT_API rushlight {

namespace detail {
std::string format(std::string_view pattern, std::format_args args);
}

/// `std::format`, instantiated once instead of in every source file.
template <class... Args>
std::string text(std::format_string<const Args&...> pattern, const Args&... args) {
  return detail::format(pattern.get(), std::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(std::format_string<const Args&...> pattern, const Args&... args) {
  detail::throw_error(pattern.get(), std::make_format_args(args...));
}

/// The message of any exception, without libtorch's backtrace.
std::string cause_of(const std::exception& error);

/// Calls `action`. What it throws becomes an Error that starts with `where()`.
template <class Where, class Action>
decltype(auto) in_context(const Where& where, const Action& action) {
  try {
    return action();
  } catch (const std::exception& error) {
    fail("{}: {}", where(), cause_of(error));
  }
}

/// The items, each spelled by `spell`, with `separator` between them.
template <class Range, class Spell>
std::string join(const Range& items, std::string_view separator, const Spell& spell) {
  return absl::StrJoin(items, separator, [&](std::string* out, const auto& item) { *out += spell(item); });
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return text("{}", item); });
}

}  // namespace RUSHLIGHT_API rushlight
