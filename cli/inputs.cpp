// From the input options to the values of a run.
#include <algorithm>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/random_inputs.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

namespace fs = std::filesystem;

// Names may hold '=' themselves, so the split is after the longest name that the model has.
std::pair<const ValueInfo&, std::string> split_assignment(const std::string& assignment, const Session& session) {
  const size_t first_sign = assignment.find('=');
  require(first_sign != std::string::npos, "-i takes NAME=FILE or NAME=LITERAL, not '{}'", assignment);
  size_t length = first_sign;
  for (const auto* inputs : {&session.inputs(), &session.optional_inputs()}) {
    for (const ValueInfo& input : *inputs) {
      if (assignment.starts_with(input.name + "=")) length = std::max(length, input.name.size());
    }
  }
  return {session.input(assignment.substr(0, length)), assignment.substr(length + 1)};
}

bool is_literal(const std::string& source) {
  std::error_code ignored;
  const bool is_non_finite = source == "NaN" || source == "Infinity" || source == "-Infinity";
  return Json::accept(source) || ((is_non_finite || source.find_first_of("[{\"") == 0) && !fs::exists(source, ignored));
}

// NumPy saves float64 and int64 unless it is told otherwise.
Value narrowed(const Value& value, const ValueInfo& input) {
  const ElementType given = value.element_type();
  const ElementType wanted = input.type.element;
  const bool is_numpy_default = given == ElementType::kDouble || given == ElementType::kInt64;
  const bool is_numeric =
      input.type.kind == Type::Kind::kTensor && wanted != ElementType::kUndefined && wanted != ElementType::kString;
  if (!is_numpy_default || !is_numeric || given == wanted) return value;
  const Tensor converted = convert_exactly(value.tensor(), wanted);
  log_note(text("input '{}': converted {} to {}", input.name, name_of(given), name_of(wanted)));
  return converted;
}

// "name:[1,2]"; without a name, just "[1,2]".
std::pair<std::string, Value> split_list(const std::string& argument, ElementType type) {
  const size_t colon = argument.rfind(":[");
  const bool has_name = colon != std::string::npos;
  const Value list =
      in_context([&] { return text("'{}' should look like NAME:[1,2]", argument); },
                 [&] { return parse_literal(has_name ? argument.substr(colon + 1) : argument, {.element = type}); });
  return {has_name ? argument.substr(0, colon) : "", list};
}

Feeds load_bundle(const fs::path& path, const Session& session) {
  if (fs::is_directory(path)) return load_input_folder(path, session);
  return extension_of(path) == ".json" ? load_polygraphy(path) : load_npz(path);
}

RandomInputs random_options(const InputArguments& arguments) {
  RandomInputs options{.seed = arguments.seed};
  for (const std::string& argument : arguments.shapes) {
    const auto [name, sizes] = split_list(argument, ElementType::kInt64);
    options.shapes[name] = to_ints(sizes.tensor());
  }
  for (const std::string& argument : arguments.ranges) {
    const auto [name, list] = split_list(argument, ElementType::kDouble);
    const auto ends = to_doubles(list.tensor());
    require(ends.size() == 2, "'{}' should look like NAME:[LOW,HIGH]", argument);
    options.ranges[name] = {ends[0], ends[1]};
  }
  return options;
}

}  // namespace

Feeds gather_inputs(const InputArguments& arguments, const Session& session) {
  Feeds feeds = arguments.bundle.empty() ? Feeds{} : load_bundle(arguments.bundle, session);
  for (const std::string& assignment : arguments.assignments) {
    const auto assigned = split_assignment(assignment, session);
    const ValueInfo& input = assigned.first;
    const std::string& source = assigned.second;
    feeds[input.name] = in_context(
        [&] { return text("input '{}'", input.name); },
        [&] { return is_literal(source) ? parse_literal(source, input.type) : load_value(source, input.type); });
  }
  for (auto& entry : feeds) {
    const ValueInfo& input = session.input(entry.first);
    entry.second =
        in_context([&] { return text("input '{}'", input.name); }, [&] { return narrowed(entry.second, input); });
  }
  if (arguments.random) add_random_inputs(feeds, session, random_options(arguments));
  for (const auto& [name, value] : feeds) log_detail(text("input '{}' is {}", name, describe(value)));
  return feeds;
}

std::vector<fs::path> input_files(const InputArguments& arguments, const Session& session) {
  std::vector<fs::path> files =
      fs::is_directory(arguments.bundle) ? numbered_files(arguments.bundle, "input") : std::vector{arguments.bundle};
  for (const std::string& assignment : arguments.assignments)
    files.emplace_back(split_assignment(assignment, session).second);
  return files;
}

}  // namespace rushlight::cli
