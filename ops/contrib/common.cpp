#include "ops/contrib/common.h"

#include <charconv>

namespace rushlight::ops::contrib {

std::vector<std::string_view> split(std::string_view table, std::string_view separators, bool keep_empty) {
  std::vector<std::string_view> parts;
  while (!table.empty()) {
    const size_t end = std::min(table.find_first_of(separators), table.size());
    if (end > 0 || keep_empty) parts.push_back(table.substr(0, end));
    table.remove_prefix(std::min(end + 1, table.size()));
  }
  return parts;
}

int64_t parse_integer(std::string_view field) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(field.begin(), field.end(), number);
  require(error == std::errc{} && end == field.end(), "'{}' in a table is not an integer", field);
  return number;
}

}  // namespace rushlight::ops::contrib
