#include "kernels/parallel/threads.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <utility>

namespace rushlight::kernels {
namespace {

struct alignas(8) Range {
  uint32_t begin;
  uint32_t end;
};

// The owner takes from the front and helpers from the back, in parts that shrink as the share does.
class alignas(64) Share {
 public:
  void assign(int64_t begin, int64_t end) {
    rest_.store({static_cast<uint32_t>(begin), static_cast<uint32_t>(end)}, std::memory_order_relaxed);
  }

  std::optional<Range> take(bool from_front) {
    for (Range rest = rest_.load(std::memory_order_relaxed); rest.begin < rest.end;) {
      const uint32_t size = (rest.end - rest.begin + 1) / 2;
      const uint32_t cut = from_front ? rest.begin + size : rest.end - size;
      const Range front{rest.begin, cut};
      const Range back{cut, rest.end};
      if (rest_.compare_exchange_weak(rest, from_front ? back : front, std::memory_order_relaxed))
        return from_front ? front : back;
    }
    return std::nullopt;
  }

 private:
  std::atomic<Range> rest_;
};

struct ThreadState {
  Team* team = nullptr;
  int64_t index = 0;
  // at::in_parallel_region is false in a team of one thread, which OpenMP may grant when more were asked for.
  bool is_sharing = false;
};
thread_local ThreadState state;

}  // namespace

Team::Team(int64_t size) : size_(size), outer_(std::exchange(state.team, this)) {}
Team::~Team() { state.team = outer_; }

int64_t thread_count() {
  if (state.is_sharing || at::in_parallel_region()) return 1;
  return state.team ? state.team->size() : at::get_num_threads();
}

int64_t thread_index() { return state.index; }

void share_work(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  const int64_t units = std::min<int64_t>(count / grain, INT32_MAX);
  const int64_t threads = units < 2 ? 1 : std::min(units, thread_count());
  if (threads == 1) {
    body(0, count);
    return;
  }
  thread_local std::vector<Share> memory;
  if (std::ssize(memory) < threads) memory = std::vector<Share>(static_cast<size_t>(threads));
  Share* shares = memory.data();
  for (int64_t i = 0; i < threads; ++i) shares[i].assign(i * units / threads, (i + 1) * units / threads);
  // unit * count / units, without overflow.
  const auto item_of = [&](int64_t unit) { return unit * (count / units) + unit * (count % units) / units; };
  const auto do_next_part = [&](int64_t own) {
    state.index = own;
    for (int64_t i = 0; i < threads; ++i) {
      if (const auto part = shares[(own + i) % threads].take(i == 0)) {
        body(item_of(part->begin), item_of(part->end));
        return true;
      }
    }
    return false;
  };
  state.is_sharing = true;
  const auto leave = c10::make_scope_exit([] { state = {.team = state.team}; });
  if (state.team) {
    state.team->run(threads, do_next_part);
    return;
  }
  at::parallel_for(0, threads, 1, [&](int64_t own, int64_t) {
    while (do_next_part(own)) {
    }
  });
}

}  // namespace rushlight::kernels
