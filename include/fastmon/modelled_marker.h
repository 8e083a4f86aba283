// Lets another profiler's trace say that it was recorded on the null GPU. All that such a trace keeps of a
// card is its properties, so the marker is in its memory size, which on a real card is a multiple of 64 KiB.
#pragma once

#include <cstdint>

namespace fastmon {

inline constexpr int64_t kModelledMemoryShortfall = 13 * int64_t{512};

constexpr bool is_modelled_card(int64_t memory_bytes) {
  constexpr int64_t kMiB = 1 << 20;
  return memory_bytes % kMiB == kMiB - kModelledMemoryShortfall;
}

}  // namespace fastmon
