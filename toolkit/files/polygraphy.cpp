// Polygraphy's JSON: arrays as .npy files in base64, among objects that name their class.
#include <absl/strings/escaping.h>
#include <nlohmann/json.hpp>

#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "support/text.h"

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

Feeds values_of(const Json& iteration) {
  const bool is_result = iteration.contains("polygraphy_class") && iteration.contains("outputs");
  Feeds values;
  for (const auto& item : (is_result ? iteration.at("outputs") : iteration).items()) {
    values[item.key()] = in_context([&] { return text("'{}'", item.key()); }, [&] { return array_of(&item.value()); });
  }
  return values;
}

PolygraphyRunner runner_of(std::string name, const Json& iterations) {
  PolygraphyRunner runner{std::move(name)};
  if (!iterations.is_array()) runner.iterations.push_back(values_of(iterations));
  for (size_t i = 0; iterations.is_array() && i < iterations.size(); ++i)
    runner.iterations.push_back(values_of(iterations[i]));
  require(!runner.iterations.empty(), "it has no iteration");
  return runner;
}

// Results are [runner, iterations] pairs, and inputs just iterations.
std::vector<PolygraphyRunner> runners_of(const Json& json) {
  if (!json.contains("lst")) return {runner_of("", json)};
  std::vector<PolygraphyRunner> runners;
  for (const Json& pair : json.at("lst")) runners.push_back(runner_of(pair.at(0).get<std::string>(), pair.at(1)));
  require(!runners.empty(), "it has no runner");
  return runners;
}

}  // namespace

Feeds load_polygraphy(const std::filesystem::path& path) { return load_polygraphy_runners(path)[0].iterations[0]; }

std::vector<PolygraphyRunner> load_polygraphy_runners(const std::filesystem::path& path) {
  const std::string content = read_file(path);
  return in_context([&] { return text("'{}' is not Polygraphy's JSON", path.string()); },
                    [&] {
                      if (const auto kind = mistaken_kind(content)) fail("the file is {}", *kind);
                      return runners_of(Json::parse(content));
                    });
}

}  // namespace rushlight
