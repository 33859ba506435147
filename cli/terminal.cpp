#include "cli/terminal.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>
#include <indicators/progress_spinner.hpp>

#include <atomic>
#include <condition_variable>
#include <iostream>
#include <mutex>
#include <thread>

#include "rushlight/display.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

void log(spdlog::level::level_enum level, std::string_view message) {
  Names lines;
  for (const auto line : std::views::split(message, '\n')) lines.push_back(printable({line.begin(), line.end()}));
  spdlog::log(level, "{}", join(lines, "\n"));
}

}  // namespace

void print_line(std::string_view line) { std::cout << printable(line) << '\n'; }
void print_json(const Json& json) { std::cout << json.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n'; }

void start_logging(bool verbose) {
  spdlog::drop_all();
  spdlog::set_default_logger(spdlog::stderr_color_mt("rushlight"));
  spdlog::set_pattern("%^%l%$: %v");
  spdlog::set_level(verbose ? spdlog::level::debug : spdlog::level::info);
}

void log_detail(std::string_view message) { log(spdlog::level::debug, message); }
void log_note(std::string_view message) { log(spdlog::level::info, message); }
void log_error(std::string_view message) { log(spdlog::level::err, message); }

struct Progress::State {
  std::atomic<double> fraction = -1;
  std::mutex mutex;
  bool is_shown = false;
  std::jthread painter;

  void paint(const std::stop_token& stop, const std::string& activity) {
    using namespace std::chrono_literals;
    namespace option = indicators::option;
    indicators::ProgressSpinner spinner{option::Stream{std::cerr}, option::PrefixText{printable(activity) + " "},
                                        option::ShowElapsedTime{true}};
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    for (auto pause = 500ms; !never.wait_for(lock, stop, pause, [&] { return stop.stop_requested(); }); pause = 200ms) {
      spinner.set_option(option::ShowPercentage{fraction >= 0});
      spinner.set_progress(static_cast<size_t>(std::clamp(fraction * 100, 0.0, 99.0)));
      is_shown = true;
    }
    erase();
  }

  void erase() {
    if (std::exchange(is_shown, false)) std::cerr << "\r\033[K" << std::flush;
  }
};

Progress::Progress(std::string activity) : state_(std::make_unique<State>()) {
  if (isatty(STDERR_FILENO) == 0) return;
  state_->painter = std::jthread([state = state_.get(), activity = std::move(activity)](const std::stop_token& stop) {
    state->paint(stop, activity);
  });
}

Progress::~Progress() = default;

void Progress::set_fraction(double fraction) { state_->fraction = fraction; }

void Progress::print_line(std::string_view line) {
  const std::scoped_lock lock(state_->mutex);
  state_->erase();
  cli::print_line(line);
  std::cout.flush();
}

}  // namespace rushlight::cli
