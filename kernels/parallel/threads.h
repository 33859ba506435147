// Dividing a list of items among threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace rushlight::kernels {

/// How many threads would share work that began now. Inside shared work it is 1.
int64_t thread_count();
/// Which of them is calling.
int64_t thread_index();

/// Calls `body(begin, end)` on parts of [0, count), of at least `grain` items where there are so many.
/// Each thread starts on its own share, which keeps its data in its cache from one node to the next, and
/// then helps with the others': cores are seldom equally fast.
void share_work(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

/// The same if there is enough work for several threads. `cost` is roughly the floats that one item reads and writes.
template <class Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  // Moving so many floats takes a little longer than waking a thread and waiting for it.
  constexpr int64_t kWorthAThread = 16384;
  if (count * cost < 2 * kWorthAThread) {
    body(int64_t{0}, count);
  } else {
    share_work(count, std::max<int64_t>(kWorthAThread / cost, 1), body);
  }
}

/// What each thread keeps from one part of some shared work to the next.
template <class T>
class PerThread {
 public:
  /// The calling thread's own, which its first call makes.
  template <class Make>
  T& get(const Make& make) {
    std::optional<T>& own = items_[static_cast<size_t>(thread_index()) % items_.size()];
    if (!own) own.emplace(make());
    return *own;
  }
  T& get() {
    return get([] { return T{}; });
  }

 private:
  std::vector<std::optional<T>> items_{static_cast<size_t>(thread_count())};
};

/// While it exists, it does the shared work of the thread that made it, in place of libtorch's threads. So a benchmark
/// or a test can see how work would be divided on a larger machine.
class Team {
 public:
  explicit Team(int64_t size);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  virtual ~Team();

  int64_t size() const { return size_; }
  /// Has each of the first `threads` members call `do_next_part(member)` until that returns false.
  virtual void run(int64_t threads, c10::function_ref<bool(int64_t)> do_next_part) = 0;

 private:
  int64_t size_;
  Team* outer_;
};

}  // namespace rushlight::kernels
