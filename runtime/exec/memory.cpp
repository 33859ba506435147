#include "rushlight/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "runtime/exec/container.h"
#include "rushlight/error.h"

namespace rushlight {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kPooledFrom = size_t{32} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxIdleBytes = size_t{1} << 30;
constexpr size_t kMaxIdleBlocks = 256;

// AddressSanitizer must see where each tensor ends.
constexpr bool kIsSanitized = C10_ASAN_ENABLED;

void check_size(size_t size) {
  require(size <= allocation_limit(), "a tensor of {} bytes is above the limit of {} (RUSHLIGHT_ALLOCATION_LIMIT)",
          size, allocation_limit());
}

class Limited final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    check_size(size);
    return inner_->allocate(size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner_->raw_deleter(); }
  void copy_data(void* destination, const void* source, size_t size) const override {
    inner_->copy_data(destination, source, size);
  }

 private:
  c10::Allocator* inner_ = c10::GetCPUAllocator();
};

class Block {
 public:
  explicit Block(size_t size) : size_(size), mapped_(size >= kHugePage ? size + kHugePage : size) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(base_ != MAP_FAILED, "out of memory: cannot allocate {} bytes", size);
    data_ = base_;
    if (size < kHugePage) return;
    size_t space = mapped_;
    std::align(kHugePage, size, data_, space);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { munmap(base_, mapped_); }

  // Huge pages cost far fewer faults and TLB misses. Only the part in use gets them, so the rest stays untouched.
  void use_huge_pages(size_t used) const {
    if (used >= kHugePage) madvise(data_, used / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  size_t size() const { return size_; }
  void* data() const { return data_; }

 private:
  size_t size_;
  size_t mapped_;
  void* base_;
  void* data_;
};

// malloc keeps small blocks at hand for each thread, which posix_memalign does not.
c10::DataPtr allocate_small(size_t size) {
  size_t space = size + kCacheLine;
  void* block = ::operator new(space);
  void* data = block;
  return {std::align(kCacheLine, size, data, space), block, [](void* context) { ::operator delete(context); },
          at::kCPU};
}

class Pool final : public c10::Allocator {
 public:
  // Never destroyed: tensors may outlive every other static.
  static Pool& instance() {
    static Pool& pool = *new Pool;
    return pool;
  }

  c10::DataPtr allocate(size_t size) override {
    check_size(size);
    if (kIsSanitized) return c10::GetDefaultCPUAllocator()->allocate(size);
    if (size < kPooledFrom) return allocate_small(size);
    Block* block = take(size).release();
    const auto give_back = [](void* context) { instance().put(std::unique_ptr<Block>(static_cast<Block*>(context))); };
    return {block->data(), block, give_back, at::kCPU};
  }
  void copy_data(void* destination, const void* source, size_t size) const override {
    std::memcpy(destination, source, size);
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    idle_.clear();
    idle_bytes_ = 0;
  }

 private:
  std::unique_ptr<Block> take(size_t size) {
    {
      // The smallest that fits, and among those the last to be freed, which is the likeliest to be in cache.
      const std::scoped_lock lock(mutex_);
      const auto waste = [&](const auto& block) { return block->size() >= size ? block->size() - size : SIZE_MAX; };
      if (const auto found = std::ranges::min_element(idle_.rbegin(), idle_.rend(), {}, waste);
          found != idle_.rend() && waste(*found) <= size / 2) {
        std::unique_ptr<Block> block = std::move(*found);
        idle_.erase(std::next(found).base());
        idle_bytes_ -= block->size();
        return block;
      }
    }
    const size_t step = std::bit_floor(size) / 4;  // Room to grow, for sizes that change from run to run.
    auto block = std::make_unique<Block>((size + step - 1) / step * step);
    block->use_huge_pages(size);
    return block;
  }

  void put(std::unique_ptr<Block> block) {
    const std::scoped_lock lock(mutex_);
    idle_bytes_ += block->size();
    idle_.push_back(std::move(block));
    while (idle_bytes_ > kMaxIdleBytes || idle_.size() > kMaxIdleBlocks) {
      idle_bytes_ -= idle_.front()->size();
      idle_.erase(idle_.begin());
    }
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<Block>> idle_;
  size_t idle_bytes_ = 0;
};

}  // namespace

at::Tensor allocate(at::IntArrayRef shape, at::ScalarType dtype, at::MemoryFormat format) {
  return at::Tensor(
      at::detail::empty_generic(shape, &Pool::instance(), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, format));
}

size_t allocation_limit() {
  static const auto kLimit = [] {
    const char* given = std::getenv("RUSHLIGHT_ALLOCATION_LIMIT");
    const auto physical = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    size_t limit = std::min(physical, container_limits().memory_bytes.value_or(physical)) / 2;
    const char* end = given ? given + std::strlen(given) : nullptr;
    require(!given || std::from_chars(given, end, limit).ptr == end,
            "RUSHLIGHT_ALLOCATION_LIMIT must be a number of bytes");
    return limit;
  }();
  return kLimit;
}

void limit_libtorch_allocations() {
  static Limited& limited = *new Limited;
  c10::SetCPUAllocator(&limited);
}

void release_idle_memory() { Pool::instance().clear(); }

}  // namespace rushlight
