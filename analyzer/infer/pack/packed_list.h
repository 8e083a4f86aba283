// A list that is read like a constant vector, in a fraction of its memory. Copies share their bytes.
#pragma once

#include <cstddef>
#include <iterator>
#include <memory>
#include <span>
#include <vector>

#include "analyzer/infer/pack/stored_bytes.h"

namespace fastmon {
namespace pack {
class Packer;
class Unpacker;
}  // namespace pack

// packed_list.cpp names the items that it can hold.
template <typename Item>
class PackedList {
 public:
  // Holds the item that it points at, so a reference lasts only until the next increment.
  class Iterator {
   public:
    using value_type = Item;
    using difference_type = std::ptrdiff_t;

    Iterator(const PackedList& list, size_t index);
    Iterator(Iterator&&) noexcept;
    Iterator& operator=(Iterator&&) noexcept;
    ~Iterator();

    const Item& operator*() const { return item_; }
    const Item* operator->() const { return &item_; }
    Iterator& operator++();
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return index_ >= list_->size_; }

    size_t index() const { return index_; }

    // Cheapest for an index that lies a little ahead.
    const Item& seek(size_t index);

   private:
    struct Block;

    void open_block(size_t block);

    const PackedList* list_;
    size_t index_;
    Item item_;
    std::unique_ptr<Block> block_;
  };

  PackedList() = default;
  explicit PackedList(std::span<const Item> items);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Iterator begin() const { return {*this, 0}; }
  std::default_sentinel_t end() const { return {}; }

  // Each of these unpacks part of a block, so a loop should iterate.
  Item operator[](size_t index) const { return *Iterator(*this, index); }
  Item front() const { return (*this)[0]; }
  Item back() const { return (*this)[size_ - 1]; }

  std::vector<Item> unpacked() const;

  // For another process, without unpacking.
  void save(pack::Packer& out) const;
  static PackedList load(pack::Unpacker& in);

 private:
  static constexpr size_t kBlockItems = 64;

  size_t size_ = 0;
  std::vector<size_t> block_ends_;
  std::shared_ptr<const pack::StoredBytes> bytes_;
};

}  // namespace fastmon
