#include "cli/watchdog.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

constexpr double kGraceSeconds = 1;
constexpr double kForever = 1e9;

// A semaphore is one of the few things that a signal handler may touch.
sem_t wake_up;
std::atomic<bool> is_interrupted = false;

void interrupt(int /*signal*/) {
  is_interrupted = true;
  sem_post(&wake_up);
}

// Embedding tables are mapped from the model's file.
void report_lost_mapping(int /*signal*/) {
  constexpr std::string_view kMessage = "error: the model's file was cut short while it was in use\n";
  std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(kFailed);
}

void wait_at_most(double seconds) {
  using namespace std::chrono;
  const auto end = system_clock::now().time_since_epoch() + duration_cast<nanoseconds>(duration<double>(seconds));
  const timespec deadline{end / 1s, end % 1s / 1ns};
  while (sem_timedwait(&wake_up, &deadline) != 0 && errno == EINTR) {
  }
}

}  // namespace

Watchdog::Watchdog(std::optional<double> seconds) : seconds_(seconds) {
  sem_init(&wake_up, 0, 0);
  std::signal(SIGINT, interrupt);
  std::signal(SIGTERM, interrupt);
  std::signal(SIGBUS, report_lost_mapping);
  std::signal(SIGXFSZ, SIG_IGN);  // The write fails instead, and its draft is removed.
  thread_ = std::jthread([this](const std::stop_token& done) { watch(done); });
}

Watchdog::~Watchdog() {
  thread_.request_stop();
  sem_post(&wake_up);
}

std::string Watchdog::reason() const {
  if (!work_.stop_requested()) return "";
  return is_interrupted ? "interrupted" : text("timed out after {:g} s", seconds_.value_or(0));
}

void Watchdog::watch(const std::stop_token& done) {
  wait_at_most(std::min(seconds_.value_or(kForever), kForever));
  if (done.stop_requested()) return;
  work_.request_stop();
  wait_at_most(kGraceSeconds);
  if (done.stop_requested()) return;
  log_error(reason());
  _exit(kFailed);
}

}  // namespace rushlight::cli
