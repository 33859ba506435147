// Dividing work among libtorch's threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>

namespace rushlight::kernels {

/// Calls `body(begin, end)` on parts of [0, count), of at least `grain` items where there are so many.
/// Each thread starts on its own share, which keeps its data in its cache from one node to the next, and
/// then helps with the others': cores are seldom equally fast. A nested call runs on the calling thread.
void share_work(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

/// The same if there is enough work for several threads. `cost` is roughly the floats that one item reads and writes.
template <class Body>
void parallel_ranges(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kWorthAThread = 16384;
  if (count * cost < 2 * kWorthAThread) {
    body(int64_t{0}, count);
  } else {
    share_work(count, std::max<int64_t>(kWorthAThread / cost, 1), body);
  }
}

}  // namespace rushlight::kernels
