// The latest items of a stream, oldest first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fastmon {

template <typename Item, size_t kCapacity>
class Ring {
 public:
  void push(const Item& item) {
    if (items_.size() < kCapacity) {
      items_.push_back(item);
    } else {
      items_[pushed_ % kCapacity] = item;
    }
    ++pushed_;
  }

  size_t size() const { return items_.size(); }
  uint64_t pushed() const { return pushed_; }
  const Item& operator[](size_t index) const { return items_[(pushed_ - items_.size() + index) % kCapacity]; }

 private:
  std::vector<Item> items_;
  uint64_t pushed_ = 0;
};

}  // namespace fastmon
