#include "kernels/parallel/tiler.h"

#include <unistd.h>

#include <numeric>
#include <ranges>

#include "kernels/simd/products.h"
#include "runtime/shapes/sizes.h"

namespace rushlight::kernels {
namespace {

constexpr int64_t kTileRows = simd::ProductKernels::kTileRows;
// So many take a little longer than waking a thread and waiting for it.
constexpr int64_t kMultiplicationsWorthAThread = 100'000;
// With so many units each, threads of unequal speed finish nearly together.
constexpr int64_t kUnitsPerThread = 8;
// A unit reads its columns anew, so it is cut flatter than this only to give all threads the same number.
constexpr int64_t kRowsOfAUnit = 48;
// The columns are mostly weights, which come from memory, and so cost more to read than rows that are in some cache.
constexpr int64_t kCostOfAColumn = 2;

// Each matrix is cut into stripes of whole column steps, and each stripe into units of nearly equal height. Threads
// take runs of units, which are numbered down one stripe after the other.
class Tiling {
 public:
  Tiling(const Grid& grid, int64_t threads)
      : grid_(grid),
        steps_(ceil_div(grid.columns, grid.column_step)),
        tiles_(ceil_div(grid.rows, kTileRows)),
        stripes_(choose_stripes(threads)),
        units_of_a_stripe_(choose_units(threads)) {}

  int64_t units() const { return grid_.matrices * stripes_ * units_of_a_stripe_; }

  // As few blocks as cover these units.
  void visit(int64_t begin, int64_t end, c10::function_ref<void(const Block&)> body) const {
    while (begin < end) {
      const int64_t stripe = begin / units_of_a_stripe_ % stripes_;
      const int64_t first = begin % units_of_a_stripe_;
      const int64_t last = std::min(first + end - begin, units_of_a_stripe_);
      const int64_t stripes =
          first == 0 ? std::clamp<int64_t>((end - begin) / units_of_a_stripe_, 1, stripes_ - stripe) : 1;
      body({begin / units_of_a_stripe_ / stripes_,
            {row_of(first), row_of(last)},
            {column_of(stripe), column_of(stripe + stripes)}});
      begin += stripes * (last - first);
    }
  }

 private:
  int64_t row_of(int64_t unit) const { return unit * grid_.rows / units_of_a_stripe_; }
  int64_t column_of(int64_t stripe) const {
    return std::min(stripe * steps_ / stripes_ * grid_.column_step, grid_.columns);
  }

  // The number of equal stripes with which each thread reads the least.
  int64_t choose_stripes(int64_t threads) const {
    const int64_t sharing = ceil_div(threads, grid_.matrices);  // The threads on one matrix.
    if (grid_.matrices >= kUnitsPerThread * threads) return 1;
    if (grid_.matrices * tiles_ < threads * kUnitsPerThread / 2) return steps_;  // The rows alone give too few units.
    const bool has_short_stripe = grid_.columns % grid_.column_step != 0;
    if (has_short_stripe && steps_ < sharing * kUnitsPerThread / 2) return 1;
    // A thread's rows and columns together, if so many threads stand side by side.
    const auto reads = [&](int64_t across) {
      return kCostOfAColumn * grid_.columns / across + grid_.rows * across / sharing;
    };
    int64_t best = 1;
    for (int64_t stripes = 2; stripes < std::min(steps_, sharing); ++stripes) {
      if (steps_ % stripes == 0 && reads(stripes) < reads(best)) best = stripes;
    }
    return reads(std::min(steps_, sharing)) < reads(best) ? steps_ : best;
  }

  int64_t choose_units(int64_t threads) const {
    const int64_t all_stripes = grid_.matrices * stripes_;
    if (all_stripes >= kUnitsPerThread * threads) return 1;
    if (grid_.setup_rows > 0) return units_worth_their_setup(all_stripes, threads);
    const int64_t even = threads / std::gcd(threads, all_stripes);  // Any multiple of it divides among the threads.
    return std::min(std::max<int64_t>(grid_.rows / kRowsOfAUnit / even, 1) * even, tiles_);
  }

  // The number with which the busiest thread is done soonest. It may leave some threads idle.
  int64_t units_worth_their_setup(int64_t all_stripes, int64_t threads) const {
    const auto time = [&](int64_t units) {
      return ceil_div(all_stripes * units, threads) * (grid_.setup_rows + grid_.rows / units);
    };
    return std::ranges::min(std::views::iota(int64_t{1}, std::min(threads, tiles_) + 1), {}, time);
  }

  const Grid& grid_;
  int64_t steps_;
  int64_t tiles_;
  int64_t stripes_;
  int64_t units_of_a_stripe_;
};

}  // namespace

// The lower bounds are those of the smallest processors in use, and also serve where the system reports nothing.
int64_t level1_budget() {
  static const int64_t kBytes = std::max<int64_t>(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32 << 10) * 2 / 3;
  return kBytes;
}

int64_t level2_budget() {
  static const int64_t kBytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10) * 2 / 5;
  return kBytes;
}

int64_t useful_threads(int64_t multiplications) {
  const int64_t worth = multiplications / kMultiplicationsWorthAThread;
  return worth < 2 ? 1 : std::min(worth, thread_count());
}

void for_each_block(const Grid& grid, c10::function_ref<void(const Block&)> body) {
  // One row waits for memory, and so takes as long as two.
  const int64_t threads = useful_threads(grid.matrices * std::max<int64_t>(grid.rows, 2) * grid.columns * grid.cost);
  if (threads == 1) {
    for (int64_t matrix = 0; matrix < grid.matrices; ++matrix) body({matrix, {0, grid.rows}, {0, grid.columns}});
    return;
  }
  const Tiling tiling(grid, threads);
  share_work(tiling.units(), 1, [&](int64_t begin, int64_t end) { tiling.visit(begin, end, body); });
}

}  // namespace rushlight::kernels
