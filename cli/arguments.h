// What the command line asks for. Only main.cpp knows how it is spelled.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "rushlight/session.h"

namespace rushlight::cli {

enum ExitStatus : uint8_t { kDone = 0, kDiffers = 1, kFailed = 2 };

struct InputArguments {
  Names assignments;
  std::filesystem::path bundle;
  bool random = false;
  Names shapes;
  Names ranges;
  uint64_t seed = 1;
};

struct Arguments {
  std::filesystem::path model;
  InputArguments inputs;
  SessionOptions session;
  bool json = false;

  std::filesystem::path saved_outputs;  // run
  std::filesystem::path profile;
  bool trace = false;
  std::vector<std::filesystem::path> folders;  // test
  double seconds = 2;                          // bench
  bool shows_plan = false;                     // inspect
  bool markdown = false;                       // ops
};

/// The values that the arguments give for the session's inputs.
Feeds gather_inputs(const InputArguments& arguments, const Session& session);
/// The files that those values come from.
std::vector<std::filesystem::path> input_files(const InputArguments& arguments, const Session& session);

ExitStatus run_command(const Arguments& arguments);
ExitStatus test_command(const Arguments& arguments);
ExitStatus bench_command(const Arguments& arguments);
ExitStatus inspect_command(const Arguments& arguments);
ExitStatus ops_command(const Arguments& arguments);

}  // namespace rushlight::cli
