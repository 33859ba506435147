#include <algorithm>
#include <chrono>

#include "cli/arguments.h"
#include "cli/terminal.h"
#include "rushlight/device.h"
#include "rushlight/files.h"
#include "support/text.h"

namespace rushlight::cli {
namespace {

constexpr size_t kLeastRuns = 3;
constexpr size_t kMostRuns = 1'000'000;
constexpr double kWarmUpShare = 0.1;

class Stopwatch {
 public:
  double milliseconds() const {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// getrusage would count the memory of the process that started this one.
double peak_resident_megabytes() {
  constexpr std::string_view kKey = "VmHWM:";
  const std::string status = read_file("/proc/self/status");
  return std::stod(status.substr(status.find(kKey) + kKey.size())) * 1024 / 1e6;
}

}  // namespace

ExitStatus bench_command(const Arguments& arguments) {
  const Stopwatch loading;
  MappedModel source(arguments.model);
  const Session session(std::move(source.model), arguments.session);
  const double load = loading.milliseconds();
  Feeds feeds = gather_inputs(arguments.inputs, session);
  for (auto& [name, value] : feeds) value = move_to(session.device(), value);
  const RunOptions options{.stop = arguments.stop};
  const auto time_run = [&] {
    const Stopwatch watch;
    session.run(feeds, options);
    synchronize(session.device());
    return watch.milliseconds();
  };
  const double first_result = load + time_run();

  const double budget = arguments.seconds * 1000;
  std::vector<double> times;
  {
    Progress progress("timing");
    for (const Stopwatch warming; warming.milliseconds() < budget * kWarmUpShare;) time_run();
    for (const Stopwatch timing;
         times.size() < kLeastRuns || (timing.milliseconds() < budget && times.size() < kMostRuns);) {
      times.push_back(time_run());
      progress.set_fraction(timing.milliseconds() / budget);
    }
  }
  source.require_unchanged();
  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  const double slow = times[times.size() * 9 / 10];
  const double memory = peak_resident_megabytes();
  if (arguments.json) {
    print_json({{"p50_ms", median},
                {"p90_ms", slow},
                {"min_ms", times.front()},
                {"runs", times.size()},
                {"load_ms", load},
                {"first_result_ms", first_result},
                {"peak_rss_mb", memory}});
  } else {
    print_line(text("median        {:.4g} ms over {} runs", median, times.size()));
    print_line(text("90% within    {:.4g} ms", slow));
    print_line(text("first result  {:.1f} ms, of which {:.1f} ms to load", first_result, load));
    print_line(text("peak memory   {:.0f} MB", memory));
  }
  return kDone;
}

}  // namespace rushlight::cli
