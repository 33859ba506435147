#include "support/text.h"

#include <c10/util/Exception.h>

#include <new>

namespace rushlight {

std::string detail::format(std::string_view pattern, std::format_args args) { return std::vformat(pattern, args); }

void detail::throw_error(std::string_view pattern, std::format_args args) { throw Error(format(pattern, args)); }

std::string cause_of(const std::exception& error) {
  if (const auto* torch_error = dynamic_cast<const c10::Error*>(&error)) return torch_error->what_without_backtrace();
  if (dynamic_cast<const std::bad_alloc*>(&error)) return "out of memory";
  return error.what();
}

}  // namespace rushlight
