// Folds numbers into one key.
#pragma once

#include <cstdint>

namespace fastmon {

template <typename... Parts>
constexpr uint64_t hash_of(Parts... parts) {
  uint64_t hash = 0x243f6a8885a308d3;
  ((hash = (hash ^ static_cast<uint64_t>(parts)) * 0x9e3779b97f4a7c15, hash ^= hash >> 29), ...);
  return hash;
}

}  // namespace fastmon
