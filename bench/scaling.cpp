// Models how a model would run on more cores than this machine has: rushlight_scaling MODEL.onnx INPUTS.npz
// docs/performance.md gives the method.
#include <ATen/Parallel.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <queue>
#include <ranges>

#include "kernels/parallel/threads.h"
#include "rushlight/session.h"
#include "rushlight/value_files.h"
#include "support/text.h"

namespace rushlight {
namespace {

constexpr int kRounds = 21;

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

template <class Action>
double seconds_of(const Action& action) {
  const double start = now();
  action();
  return now() - start;
}

double median(Doubles values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Runs the parts of each region one after the other, each for the member that would have been free first.
class SimulatedTeam : public kernels::Team {
 public:
  // A barrier is a tree, with a level for each doubling of the threads.
  SimulatedTeam(int64_t threads, double barrier_of_two)
      : Team(threads), barrier_(barrier_of_two * std::log2(threads)) {}

  void run(int64_t threads, c10::function_ref<bool(int64_t)> do_next_part) override {
    const double start = now();
    using Member = std::pair<double, int64_t>;  // When it is free, and its index.
    std::priority_queue<Member, std::vector<Member>, std::greater<>> busy;
    for (int64_t i = 0; i < threads; ++i) busy.emplace(0, i);
    double latest = 0;
    while (!busy.empty()) {
      auto [clock, index] = busy.top();
      busy.pop();
      bool has_worked = false;
      clock += seconds_of([&] { has_worked = do_next_part(index); });
      latest = std::max(latest, clock);
      if (!has_worked) continue;
      busy.emplace(clock, index);
      ++parts;
    }
    saved_ += now() - start - latest - barrier_;
    ++regions;
  }

  // What a clock would show if the team were real.
  double clock() const { return now() - saved_; }

  int64_t regions = 0;
  int64_t parts = 0;

 private:
  double barrier_;
  double saved_ = 0;
};

// The time of each node in several runs. Medians are taken node by node, so that an interrupt spoils only one of them.
class Timeline : public Observer {
 public:
  struct Entry {
    std::string label;
    Doubles seconds;
  };

  void record(const Session& session, const Feeds& feeds, const SimulatedTeam& team) {
    std::tie(team_, last_, next_) = std::tuple(&team, team.clock(), 0);
    session.run(feeds, {.observer = this});
  }

  void after(const Node& node, const Call& call) override {
    const double seconds = team_->clock() - last_;
    if (next_ == entries.size()) entries.push_back({text("{} giving {}", node.label(), describe(call.output(0)))});
    entries[next_++].seconds.push_back(seconds);
    last_ = team_->clock();
  }

  double total() const {
    double sum = 0;
    for (const Entry& entry : entries) sum += median(entry.seconds);
    return sum;
  }

  std::vector<Entry> entries;

 private:
  const SimulatedTeam* team_ = nullptr;
  double last_ = 0;
  size_t next_ = 0;
};

// What it costs two real threads to start and end a region.
double barrier_seconds() {
  constexpr int kRegions = 1000;
  at::set_num_threads(2);
  Doubles times(kRounds);
  for (double& time : times) {
    time = seconds_of([] {
      for (int i = 0; i < kRegions; ++i) kernels::share_work(2, 1, [](int64_t, int64_t) {});
    });
  }
  return median(times) / kRegions;
}

void print_worst_nodes(const Timeline& alone, const Timeline& shared, int64_t threads) {
  constexpr size_t kShown = 8;
  std::vector<std::pair<double, std::string>> losses;
  for (size_t i = 0; i < alone.entries.size(); ++i) {
    const double before = median(alone.entries[i].seconds);
    const double after = median(shared.entries.at(i).seconds);
    losses.emplace_back(after - before / static_cast<double>(threads),
                        text("{:8.1f} µs, {:4.1f}×: {}", 1e6 * after, before / after, alone.entries[i].label));
  }
  std::ranges::sort(losses, std::greater{});
  for (const auto& [loss, line] : losses | std::views::take(kShown)) std::cout << line << '\n';
}

void report(const std::filesystem::path& model, const std::filesystem::path& inputs) {
  const double barrier = barrier_seconds();
  const Session session(model, {.threads = 1});
  const Session pair(model, {.threads = 2});
  const Feeds feeds = load_npz(inputs);
  const auto warm_seconds = [&](const Session& timed) {
    timed.run(feeds);
    return seconds_of([&] { timed.run(feeds); });
  };
  Doubles gains(kRounds);
  for (double& gain : gains) gain = warm_seconds(session) / warm_seconds(pair);
  std::cout << text("Two real threads gain {:.2f}×, and their barrier takes {:.2f} µs.\n", median(gains),
                    1e6 * barrier);
  for (const int64_t threads : {2, 16, 64}) {
    Timeline alone;
    Timeline shared;
    std::string counts;
    // The two take turns, since the machine's speed drifts.
    for (int round = 0; round < kRounds; ++round) {
      alone.record(session, feeds, SimulatedTeam(1, barrier));
      SimulatedTeam team(threads, barrier);
      shared.record(session, feeds, team);
      counts = text("{} regions of {} parts", team.regions, team.parts);
    }
    std::cout << text("\n{} threads are modelled to gain {:.1f}×, in {}. These nodes lose the most:\n", threads,
                      alone.total() / shared.total(), counts);
    print_worst_nodes(alone, shared, threads);
  }
}

}  // namespace
}  // namespace rushlight

int main(int count, char** words) {
  try {
    rushlight::require(count == 3, "usage: rushlight_scaling MODEL.onnx INPUTS.npz");
    rushlight::report(words[1], words[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
