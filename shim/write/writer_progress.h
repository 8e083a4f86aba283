// The job's exit waits for the writer only while this count moves.
#pragma once

#include <atomic>
#include <cstdint>

namespace fastmon::shim {

[[gnu::visibility("hidden")]] inline constinit std::atomic<uint64_t> writer_progress{0};

// For the writer thread, before each call that a stalled file system would hold.
inline void note_progress() { writer_progress.fetch_add(1, std::memory_order_relaxed); }

}  // namespace fastmon::shim
