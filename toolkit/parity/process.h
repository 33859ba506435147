// Running a suspect in another process.
#pragma once

#include <filesystem>
#include <stop_token>

#include "rushlight/model.h"

namespace rushlight::parity {

/// A new private folder, removed with the object.
class Workplace {
 public:
  Workplace();
  Workplace(const Workplace&) = delete;
  Workplace& operator=(const Workplace&) = delete;
  ~Workplace();
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Runs the program `words[0]`, which is looked for in PATH. If it fails, the error calls it `title` and has the end of
/// what it printed.
void run_process(Names words, const std::string& title, const Workplace& place, const std::stop_token& stop);

}  // namespace rushlight::parity
