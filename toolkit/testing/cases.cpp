#include "rushlight/cases.h"

#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "rushlight/carrier.h"
#include "rushlight/display.h"
#include "rushlight/files.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight {
namespace {

namespace fs = std::filesystem;
using Difference = std::optional<std::string>;

Difference tensor_difference(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance) {
  if (actual.is_complex()) return tensor_difference(at::view_as_real(actual), at::view_as_real(expected), tolerance);
  const bool exact = is_integer(actual.scalar_type()) || actual.scalar_type() == at::kBool;
  const Tensor got = convert(actual.cpu(), exact ? at::kLong : at::kDouble).flatten();
  const Tensor wanted = convert(expected.cpu(), got.scalar_type()).flatten();
  const double relative = tolerance.relative.value_or(actual.scalar_type() == at::kBFloat16 ? 0x1p-6 : 1e-3);
  const Tensor wrong =
      exact ? got != wanted : ~at::isclose(got, wanted, relative, tolerance.absolute, /*equal_nan=*/true);
  const auto count = wrong.sum().item<int64_t>();
  if (count == 0) return std::nullopt;
  const Tensor error = (got.to(at::kDouble) - wanted.to(at::kDouble)).abs().nan_to_num(HUGE_VAL);
  const auto worst = error.masked_fill(~wrong, -1).argmax().item<int64_t>();
  const auto spell = [&](const Tensor& x) {
    return exact ? text("{}", x[worst].item<int64_t>()) : text("{:.9g}", x[worst].item<double>());
  };
  return text("{} of {} elements differ; at {} it is {}, expected {}", count, got.numel(),
              position_of(worst, actual.sizes()), spell(got), spell(wanted));
}

Difference list_difference(const std::vector<Value>& actual, const std::vector<Value>& expected,
                           const Tolerance& tolerance) {
  for (size_t i = 0; i < actual.size(); ++i) {
    if (const Difference difference = find_difference(actual[i], expected[i], tolerance))
      return text("item {}: {}", i, *difference);
  }
  return std::nullopt;
}

// A map has no order, so its entries are compared key by key.
Difference map_difference(const Map& actual, const Map& expected, const Tolerance& tolerance) {
  const auto sorted = [](const Map& map) {
    const Carrier keys(Carry::kOrder, {&map.keys, 1});
    const Carrier values(Carry::kBits, {&map.values, 1});
    const Tensor order = keys.encode(map.keys).argsort();
    return std::vector{keys.decode(keys.encode(map.keys).take(order)),
                       values.decode(values.encode(map.values).cpu().take(order))};
  };
  return list_difference(sorted(actual), sorted(expected), tolerance);
}

Tolerance tolerance_of(const fs::path& folder) {
  Tolerance tolerance;
  if (!fs::exists(folder / "data.json")) return tolerance;
  const auto data = nlohmann::json::parse(read_file(folder / "data.json"));
  if (data.contains("rtol")) tolerance.relative = data["rtol"].get<double>();
  tolerance.absolute = data.value("atol", tolerance.absolute);
  return tolerance;
}

Difference run_data_set(const Session& session, const fs::path& folder, const Tolerance& tolerance,
                        const RunOptions& options) {
  const std::vector<Value> outputs = session.run(load_input_folder(folder, session), options);
  const std::vector<fs::path> files = numbered_files(folder, "output");
  require(files.size() == outputs.size(), "it has {} expected outputs, but the model gives {}", files.size(),
          outputs.size());
  for (size_t i = 0; i < files.size(); ++i) {
    const ValueInfo& output = session.outputs()[i];
    const Value expected =
        load_proto_value(files[i], output.type.kind == Type::Kind::kUnknown ? Type::of(outputs[i]) : output.type).value;
    if (const Difference difference = find_difference(outputs[i], expected, tolerance))
      return text("output '{}': {}", output.name, *difference);
  }
  return std::nullopt;
}

CaseResult run_data_sets(const fs::path& folder, const SessionOptions& options, const RunOptions& run_options) {
  std::vector<fs::path> data_sets;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.is_directory() && entry.path().filename().string().starts_with("test_data_set_"))
      data_sets.push_back(entry.path());
  }
  require(!data_sets.empty(), "it has no test_data_set_N folder");
  std::ranges::sort(data_sets);
  const Session session(folder / "model.onnx", options);
  const Tolerance tolerance = tolerance_of(folder);
  for (const fs::path& data_set : data_sets) {
    const std::string name = data_set.filename().string();
    const Difference difference =
        in_context([&] { return name; }, [&] { return run_data_set(session, data_set, tolerance, run_options); });
    if (difference) return {CaseResult::Status::kFail, text("{}: {}", name, *difference)};
  }
  return {};
}

}  // namespace

std::optional<std::string> find_difference(const Value& actual, const Value& expected, const Tolerance& tolerance) {
  if (describe(actual) != describe(expected))
    return text("it is {}, expected {}", describe(actual), describe(expected));
  if (actual.is_tensor()) return tensor_difference(actual.tensor(), expected.tensor(), tolerance);
  if (actual.is_sequence()) return list_difference(actual.sequence().items, expected.sequence().items, tolerance);
  if (actual.is_map()) return map_difference(actual.map(), expected.map(), tolerance);
  if (actual.is_none()) return std::nullopt;
  const Names& items = actual.strings().items;
  const auto [got, wanted] = std::ranges::mismatch(items, expected.strings().items);
  if (got == items.end()) return std::nullopt;
  return text("at {} it is '{}', expected '{}'", position_of(got - items.begin(), actual.shape()), *got, *wanted);
}

std::vector<fs::path> find_cases(const fs::path& root) {
  require(fs::is_directory(root), "'{}' is not a folder", root.string());
  std::vector<fs::path> cases;
  for (const auto& entry : fs::recursive_directory_iterator(root, fs::directory_options::follow_directory_symlink)) {
    if (entry.path().filename() == "model.onnx") cases.push_back(entry.path().parent_path());
  }
  std::ranges::sort(cases);
  return cases;
}

CaseResult run_case(const fs::path& folder, const SessionOptions& options, const RunOptions& run_options) {
  try {
    return run_data_sets(folder, options, run_options);
  } catch (const std::exception& error) {
    return {CaseResult::Status::kError, cause_of(error)};
  }
}

}  // namespace rushlight
