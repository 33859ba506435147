#include "kernels/parallel/scratch.h"

#include <algorithm>
#include <array>
#include <bit>

#include "rushlight/memory.h"

namespace rushlight::kernels {
namespace {

// No kernel holds more at once.
constexpr size_t kKeptBlocks = 4;
// This is 4 MB. The work on a larger block takes so long that the pool's lock does not matter.
constexpr int64_t kMostKeptFloats = 1 << 20;

}  // namespace

Scratch::Scratch(int64_t floats) {
  thread_local std::array<Tensor, kKeptBlocks> kept;
  // A block is in use while a Scratch holds it too. Another thread may be the one that lets it go.
  auto* const idle = std::ranges::find_if(kept, [](const Tensor& block) { return block.use_count() <= 1; });
  // AddressSanitizer must see where each block ends.
  if (idle == kept.end() || floats > kMostKeptFloats || C10_ASAN_ENABLED) {
    block_ = allocate({floats});
  } else {
    if (!idle->defined() || idle->numel() < floats)
      *idle = allocate({static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(floats)))});
    block_ = *idle;
  }
  data_ = block_.data_ptr();
}

}  // namespace rushlight::kernels
