#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace fastmon::shim {

// A cache from a library's handle to the Entry whose `handle` it is. Lookups take no lock; the owner
// serialises changes. Entries are never changed or freed, so a lookup that races with a change is still safe.
template <typename Entry, int kBits>
class HandleTable {
 public:
  const Entry* find(const void* handle) const {
    size_t slot = home_of(handle);
    for (size_t probes = 0; probes < kSlots; ++probes, slot = (slot + 1) % kSlots) {
      const Entry* entry = slots_[slot].load(std::memory_order_acquire);
      if (entry == nullptr || entry->handle == handle) return entry;
    }
    return nullptr;
  }

  // Replaces the entry for the same handle. A table that gets crowded starts afresh.
  void insert(const Entry* entry) {
    if (size_ >= kSlots / 2) clear();
    for (size_t slot = home_of(entry->handle);; slot = (slot + 1) % kSlots) {
      const Entry* held = slots_[slot].load(std::memory_order_relaxed);
      if (held != nullptr && held->handle != entry->handle) continue;
      size_ += held == nullptr ? 1 : 0;
      slots_[slot].store(entry, std::memory_order_release);
      return;
    }
  }

  size_t size() const { return size_; }

  void clear() {
    if (size_ == 0) return;
    for (auto& slot : slots_) slot.store(nullptr, std::memory_order_relaxed);
    size_ = 0;
  }

 private:
  static constexpr size_t kSlots = size_t{1} << kBits;

  static size_t home_of(const void* handle) {
    return reinterpret_cast<uintptr_t>(handle) * 0x9e3779b97f4a7c15 >> (64 - kBits);
  }

  std::array<std::atomic<const Entry*>, kSlots> slots_{};
  size_t size_ = 0;
};

}  // namespace fastmon::shim
