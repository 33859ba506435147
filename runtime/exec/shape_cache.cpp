#include "rushlight/shape_cache.h"

#include <absl/container/node_hash_map.h>
#include <absl/types/span.h>

#include <mutex>
#include <random>
#include <vector>

#include "rushlight/value.h"

namespace rushlight {

void ShapeKey::add(const Value& value) {
  add(static_cast<int64_t>(value.element_type()));
  if (value.is_tensor() || value.is_strings()) add(value.shape());
}

namespace detail {

struct ShapeStore::Table {
  struct Hash {
    size_t operator()(const ShapeKey& key) const { return absl::HashOf(absl::MakeConstSpan(key.numbers())); }
  };
  std::mutex mutex;
  absl::node_hash_map<ShapeKey, std::shared_ptr<const void>, Hash> items;
};

namespace {

using Table = ShapeStore::Table;
using Item = std::shared_ptr<const void>;

// For the key, the ticket and the allocator's own records.
constexpr size_t kBytesOfAnEntry = 1024;

// The items of all caches. Its lock is taken before that of a table.
// NOLINTNEXTLINE(bugprone-random-generator-seed): any sequence will do.
class Ledger {
 public:
  // Never destroyed: a session may outlive every other static.
  static Ledger& instance() {
    static Ledger& ledger = *new Ledger;
    return ledger;
  }

  void add(Table& table, const ShapeKey& key, Item item, size_t bytes) {
    std::vector<Item> dropped;  // They may own caches, and so are destroyed after the lock is released.
    const std::scoped_lock lock(mutex_);
    while (bytes_ + bytes > kShapeCacheBudget) dropped.push_back(drop_any());
    const std::scoped_lock table_lock(table.mutex);
    const auto [entry, is_new] = table.items.try_emplace(key, std::move(item));
    if (!is_new) return;
    tickets_.push_back({&table, &entry->first, bytes});
    bytes_ += bytes;
  }

  void forget(const Table& table) {
    const std::scoped_lock lock(mutex_);
    if (table.items.empty()) return;
    for (const Ticket& ticket : tickets_) bytes_ -= ticket.table == &table ? ticket.bytes : 0;
    std::erase_if(tickets_, [&](const Ticket& ticket) { return ticket.table == &table; });
  }

 private:
  struct Ticket {
    Table* table;
    const ShapeKey* key;
    size_t bytes;
  };

  // At random. To drop the least recently used would miss every time in a cycle of shapes that is one too long.
  Item drop_any() {
    std::swap(tickets_[random_() % tickets_.size()], tickets_.back());
    const Ticket ticket = tickets_.back();
    tickets_.pop_back();
    bytes_ -= ticket.bytes;
    const std::scoped_lock lock(ticket.table->mutex);
    return std::move(ticket.table->items.extract(*ticket.key).mapped());
  }

  std::mutex mutex_;
  std::vector<Ticket> tickets_;
  size_t bytes_ = 0;
  std::minstd_rand random_;
};

}  // namespace

ShapeStore::ShapeStore() : table_(std::make_unique<Table>()) {}
ShapeStore::~ShapeStore() { Ledger::instance().forget(*table_); }

Item ShapeStore::find(const ShapeKey& key) const {
  const std::scoped_lock lock(table_->mutex);
  const auto found = table_->items.find(key);
  return found == table_->items.end() ? nullptr : found->second;
}

void ShapeStore::insert(const ShapeKey& key, Item item, size_t bytes) const {
  if (bytes <= kShapeCacheBudget - kBytesOfAnEntry)
    Ledger::instance().add(*table_, key, std::move(item), bytes + kBytesOfAnEntry);
}

}  // namespace detail
}  // namespace rushlight
