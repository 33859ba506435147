#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <thread>

namespace rushlight::cli {

/// Asks the work to stop at Ctrl-C, SIGTERM or a timeout. If it does not stop within a second, as in the middle of one
/// long kernel, this ends the process.
class Watchdog {
 public:
  explicit Watchdog(std::optional<double> seconds);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  std::stop_token token() const { return work_.get_token(); }
  /// Why a stop was asked for; empty if none was.
  std::string reason() const;

 private:
  void watch(const std::stop_token& done);

  std::optional<double> seconds_;
  std::stop_source work_;
  std::jthread thread_;
};

}  // namespace rushlight::cli
