// What the command line asks for. Only main.cpp knows how it is spelled.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>
#include <string>

#include "rushlight/parity.h"
#include "rushlight/steps.h"

namespace rushlight::cli {

enum ExitStatus : uint8_t { kDone = 0, kDiffers = 1, kFailed = 2, kInconclusive = 3 };

using Paths = std::vector<std::filesystem::path>;

struct InputArguments {
  Names assignments;
  std::filesystem::path bundle;
  bool random = false;
  Names shapes;
  Names ranges;
  uint64_t seed = 1;
};

struct CompareArguments {
  std::filesystem::path dump;
  std::filesystem::path other_model;
  std::string command;
  parity::PackagedRuntime runtime;
  std::string variant;  ///< The options of --against, as they were given.
  Precision allow = Precision::kModel;
  Names atol;
  Names rtol;
  std::filesystem::path report;
  std::filesystem::path reproducer;
};

struct WrapArguments {
  trace::WrapOptions::Pre pre = trace::WrapOptions::Pre::kNothing;
  std::string post;
  int64_t k = 5;
  std::filesystem::path vocabulary;
  std::filesystem::path labels;
  std::filesystem::path destination;
};

struct Arguments {
  std::filesystem::path model;
  InputArguments inputs;
  SessionOptions session;
  std::stop_token stop;
  bool json = false;
  Names words;  ///< The command line.

  std::filesystem::path saved_outputs;  // run
  std::filesystem::path profile;
  bool trace = false;
  Paths folders;            // test
  double seconds = 2;       // bench
  bool shows_plan = false;  // inspect
  bool markdown = false;    // ops
  CompareArguments compare;
  WrapArguments wrap;
};

/// The values that the arguments give for the session's inputs.
Feeds gather_inputs(const InputArguments& arguments, const Session& session);
/// The files that those values come from.
Paths input_files(const InputArguments& arguments, const Session& session);
void refuse_to_overwrite(const Paths& read, const Paths& written);

/// A model whose embedding tables stay in its file, which saves time and memory while nothing writes to that.
class MappedModel {
 public:
  explicit MappedModel(const std::filesystem::path& path);
  MappedModel(const MappedModel&) = delete;
  MappedModel& operator=(const MappedModel&) = delete;
  ~MappedModel();
  /// To be called before a result is trusted.
  void require_unchanged() const;

  Model model;
  Paths files;

 private:
  int descriptor_;
  std::filesystem::path path_;
  struct stat before_{};
};

ExitStatus run_command(const Arguments& arguments);
ExitStatus test_command(const Arguments& arguments);
ExitStatus bench_command(const Arguments& arguments);
ExitStatus compare_command(const Arguments& arguments);
ExitStatus wrap_command(const Arguments& arguments);
ExitStatus inspect_command(const Arguments& arguments);
ExitStatus ops_command(const Arguments& arguments);

}  // namespace rushlight::cli
