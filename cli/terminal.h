// Results go to stdout; notes and progress go to stderr.
#pragma once

#include <nlohmann/json.hpp>

#include <memory>
#include <string>
#include <string_view>

namespace rushlight::cli {

using Json = nlohmann::ordered_json;

void print_line(std::string_view line);
void print_json(const Json& json);

void start_logging(bool verbose);
void log_detail(std::string_view message);
void log_note(std::string_view message);
void log_error(std::string_view message);

/// A status line on stderr, if that is a terminal. It appears once the work has lasted a moment, and is erased after
/// it.
class Progress {
 public:
  explicit Progress(std::string activity);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Without this, only the elapsed time is shown.
  void set_fraction(double fraction);
  /// Prints a result without tearing the status line.
  void print_line(std::string_view line);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rushlight::cli
