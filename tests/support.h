#pragma once

#include <ATen/ATen.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>

#include "rushlight/cases.h"
#include "rushlight/session.h"
#include "support/text.h"

namespace rushlight::test {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using Values = std::vector<Value>;

fs::path source_folder();
fs::path& conformance_folder();
fs::path example_operators();
fs::path program_path();
bool decodes_images();
bool multiplies_bfloat16();

/// A new folder, removed with the object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();
  fs::path operator/(const fs::path& name) const { return path_ / name; }
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// A tensor from its type and a JSON literal, such as `of("int8", "[1,2]")`.
Value of(std::string_view type, std::string_view literal);
inline Value floats(std::string_view literal) { return of("float", literal); }
inline Value ints(std::string_view literal) { return of("int64", literal); }

/// A graph, and perhaps functions, in ONNX's text syntax.
Model model_of(const std::string& source, int64_t opset = 23, const std::map<std::string, Value>& weights = {});
/// A model of one node, such as "Softmax <axis = 0>". An input that is none is omitted.
Model node_model(const std::string& op, int64_t opset, const Values& inputs, size_t outputs = 1);
/// Feeds the inputs in order, skipping those that are none.
Values run(const Session& session, const Values& inputs, const RunOptions& options = {});

/// The values on the device of the tests. A few integers would otherwise stay on the host, and be computed there.
Values on_device(Values values);

/// Where `keep_as_seed` writes; nowhere if it is empty.
inline fs::path seed_folder;
/// Saves a small model with its inputs as their defaults, for the fuzzer to start from.
void keep_as_seed(Model model, const Values& inputs);

void check_equal(const Values& actual, const Values& expected, const Tolerance& tolerance = {1e-5, 1e-6});
/// Runs the model under both plans, on the device too, and in float64, and checks that the inputs stay as
/// they were.
void check_model(const Model& model, const Values& inputs, const Values& expected);
inline void check_node(const std::string& op, int64_t opset, const Values& inputs, const Values& expected) {
  check_model(node_model(op, opset, inputs, expected.size()), inputs, expected);
}

/// Checks that the fast plan gives what the plain one does, with NaN and infinity in the same places.
void check_plans_agree(const Model& model, const Values& inputs, double tolerance = 2e-5);
/// The operators of the fast plan, in order.
Names fast_operators(const Model& model);
/// The operators whose fast kernel declines in a run of the fast plan, in order.
Names declined_operators(const Model& model, const Values& inputs);

}  // namespace rushlight::test
