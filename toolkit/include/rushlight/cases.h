// Test cases in ONNX's layout: model.onnx, test_data_set_N/{input,output}_K.pb and perhaps data.json.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "rushlight/session.h"

namespace RUSHLIGHT_API rushlight {

/// Floats match within `absolute + relative * |expected|`.
struct Tolerance {
  std::optional<double> relative;  ///< If absent, 1e-3, or 2^-6 for bfloat16.
  double absolute = 1e-7;
};

/// How two values differ; nothing if they match. Types and shapes must be equal, integers and strings
/// exact, and NaN matches NaN.
std::optional<std::string> find_difference(const Value& actual, const Value& expected, const Tolerance& tolerance = {});

struct CaseResult {
  enum class Status : uint8_t { kPass, kFail, kError };
  Status status = Status::kPass;
  std::string message;
};

/// Every case folder at or below `root`, sorted.
std::vector<std::filesystem::path> find_cases(const std::filesystem::path& root);
CaseResult run_case(const std::filesystem::path& folder, const SessionOptions& options = {},
                    const RunOptions& run_options = {});

}  // namespace RUSHLIGHT_API rushlight
