#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "rushlight/value.h"

namespace RUSHLIGHT_API rushlight {

/// Identifies the types and shapes of some values.
class ShapeKey {
 public:
  void add(int64_t number) { numbers_.push_back(number); }
  void add(at::IntArrayRef shape) {
    add(static_cast<int64_t>(shape.size()));
    numbers_.append(shape.begin(), shape.end());
  }
  void add(const Value& value) {
    add(static_cast<int64_t>(value.element_type()));
    if (value.is_tensor() || value.is_strings()) add(value.shape());
  }
  bool operator==(const ShapeKey& other) const { return numbers_ == other.numbers_; }

 private:
  c10::SmallVector<int64_t, 24> numbers_;
};

/// A thread-safe cache of what was worked out for a set of shapes. It drops the least recently used.
template <class T>
class ShapeCache {
 public:
  explicit ShapeCache(size_t capacity = 64) : capacity_(capacity) {}

  std::shared_ptr<const T> find(const ShapeKey& key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found == entries_.end()) return nullptr;
    std::rotate(entries_.begin(), found, found + 1);
    return entries_.front().second;
  }

  std::shared_ptr<const T> insert(const ShapeKey& key, T item) const {
    auto shared = std::make_shared<const T>(std::move(item));
    const std::scoped_lock lock(mutex_);
    if (entries_.size() == capacity_) entries_.pop_back();
    entries_.emplace(entries_.begin(), key, shared);
    return shared;
  }

  template <class Make>
  std::shared_ptr<const T> get(const ShapeKey& key, const Make& make) const {
    auto found = find(key);
    return found ? found : insert(key, make());
  }

 private:
  using Entry = std::pair<ShapeKey, std::shared_ptr<const T>>;
  size_t capacity_;
  mutable std::mutex mutex_;
  mutable std::vector<Entry> entries_;
};

}  // namespace RUSHLIGHT_API rushlight
