// Dividing matrices among threads, and fitting blocks to the caches.
#pragma once

#include "kernels/parallel/threads.h"

namespace rushlight::kernels {

/// The bytes that a kernel may plan to keep in a core's first-level cache, and in its second. Each is a part of what
/// the processor reports, since other data streams through as well.
int64_t level1_budget();
int64_t level2_budget();

/// How many threads so many multiplications are worth, of those that there are.
int64_t useful_threads(int64_t multiplications);

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

/// The outputs of some products of one size. Computing a block of one reads its rows of the left operand and its
/// columns of the right.
struct Grid {
  int64_t matrices = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t column_step = 1;  ///< A block starts at a multiple of this.
  int64_t cost = 1;         ///< Of one output, in multiplications.
  /// A thread that starts on a matrix must first do as much as so many rows take, as when it packs an operand.
  int64_t setup_rows = 0;
};

struct Block {
  int64_t matrix = 0;
  Interval rows;
  Interval columns;
};

/// Calls `body` on blocks that cover each output once, on several threads if that pays. The grid is not empty.
void for_each_block(const Grid& grid, c10::function_ref<void(const Block&)> body);

}  // namespace rushlight::kernels
