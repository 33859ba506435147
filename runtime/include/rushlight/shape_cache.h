#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <utility>

#include "rushlight/api.h"

namespace RUSHLIGHT_API rushlight {

class Value;

/// Identifies the types and shapes of some values.
class ShapeKey {
 public:
  void add(int64_t number) { numbers_.push_back(number); }
  void add(c10::IntArrayRef shape) {
    add(static_cast<int64_t>(shape.size()));
    numbers_.append(shape.begin(), shape.end());
  }
  void add(const Value& value);
  bool operator==(const ShapeKey& other) const { return numbers_ == other.numbers_; }
  c10::IntArrayRef numbers() const { return numbers_; }

 private:
  c10::SmallVector<int64_t, 24> numbers_;
};

/// What all shape caches of the process may hold together.
inline constexpr size_t kShapeCacheBudget = size_t{128} << 20;

namespace detail {

/// A ShapeCache, whatever its items are.
class ShapeStore {
 public:
  ShapeStore();
  ShapeStore(const ShapeStore&) = delete;
  ShapeStore& operator=(const ShapeStore&) = delete;
  ~ShapeStore();

  std::shared_ptr<const void> find(const ShapeKey& key) const;
  void insert(const ShapeKey& key, std::shared_ptr<const void> item, size_t bytes) const;

  struct Table;

 private:
  std::unique_ptr<Table> table_;
};

}  // namespace detail

/// A thread-safe cache of what was worked out for a set of shapes. An item may be dropped at any time, to make room for
/// one of any cache.
template <class T>
class ShapeCache {
 public:
  std::shared_ptr<const T> find(const ShapeKey& key) const {
    return std::static_pointer_cast<const T>(store_.find(key));
  }

  /// `bytes` is about what dropping the item would free.
  std::shared_ptr<const T> insert(const ShapeKey& key, T item, size_t bytes) const {
    auto shared = std::make_shared<const T>(std::move(item));
    store_.insert(key, shared, bytes);
    return shared;
  }

  template <class Make, class BytesOf>
  std::shared_ptr<const T> get(const ShapeKey& key, const Make& make, const BytesOf& bytes_of) const {
    if (auto found = find(key)) return found;
    T item = make();
    const size_t bytes = bytes_of(item);
    return insert(key, std::move(item), bytes);
  }

 private:
  detail::ShapeStore store_;
};

}  // namespace RUSHLIGHT_API rushlight
