// Polygraphy's JSON: arrays as .npy files in base64, among objects that name their class.
#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>

#include "rushlight/files.h"
#include "rushlight/value_files.h"

namespace rushlight {
namespace {

using Json = nlohmann::json;

constexpr int kMaxWrappers = 4;

Value array_of(const Json* json) {
  for (int depth = 0; depth < kMaxWrappers && json->contains("values"); ++depth) json = &json->at("values");
  require(json->contains("array") || !json->contains("tensor"), "it is a pickled torch tensor; save NumPy arrays");
  std::string bytes;
  require(absl::Base64Unescape(json->at("array").get_ref<const std::string&>(), &bytes), "its data is not base64");
  return parse_npy(bytes);
}

Feeds first_iteration(const Json& json) {
  // Results are [runner, iterations] pairs, and inputs just iterations.
  const Json& first = json.contains("lst") ? json.at("lst").at(0).at(1).at(0) : json.is_array() ? json.at(0) : json;
  const bool is_result = first.contains("polygraphy_class") && first.contains("outputs");
  Feeds values;
  for (const auto& item : (is_result ? first.at("outputs") : first).items()) {
    values[item.key()] = in_context([&] { return text("'{}'", item.key()); }, [&] { return array_of(&item.value()); });
  }
  return values;
}

}  // namespace

Feeds load_polygraphy(const std::filesystem::path& path) {
  const std::string content = read_file(path);
  return in_context([&] { return text("'{}' is not Polygraphy's JSON", path.string()); },
                    [&] {
                      if (const auto kind = mistaken_kind(content)) fail("the file is {}", *kind);
                      return first_iteration(Json::parse(content));
                    });
}

}  // namespace rushlight
