// Carries records from the job's threads to the writer, in the order in which they happened.
//
// A thread fills a chunk that it alone owns, then takes the lowest free one, so the memory in use stays
// small and warm. Each record takes a process-wide sequence number just before it is written, and the
// writer merges the chunks by it. No side ever waits for the other: when the writer is too far behind, or no
// chunk is free, a record is dropped.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "fastmon/events.h"

namespace fastmon::shim {

// The payload follows it.
struct RecordHeader {
  uint64_t sequence;
  int64_t unix_ns;
  uint16_t bytes;  // With this header; a multiple of 8.
  uint8_t kind;
  Phase phase;
  int16_t device;
  uint16_t thread;
};
static_assert(sizeof(RecordHeader) == 24);

struct Chunk {
  static constexpr uint32_t kCapacity = (64 << 10) - 64;

  std::atomic<uint32_t> published;
  std::atomic<bool> closed;
  alignas(64) std::byte bytes[kCapacity];
};

// Where a thread writes.
struct ChunkCursor {
  Chunk* chunk = nullptr;
  uint32_t room = 0;
};

// Starts as zeroed memory, of which only the part in use is ever touched.
class Buffers {
 public:
  static constexpr size_t kChunks = 640;  // Each thread that records holds one, however little it writes.
  static constexpr int64_t kMostWaitingBytes = 12 << 20;

  // Room for one record at the cursor, whose chunk is replaced when full. Null if there is none.
  RecordHeader* reserve(ChunkCursor& cursor, size_t bytes) {
    if (bytes > cursor.room) [[unlikely]] {
      if (!replace(cursor)) return nullptr;
    }
    std::byte* end = cursor.chunk->bytes + Chunk::kCapacity;
    if (cursor.room > kPrefetchBytes) prepare_to_write(end - cursor.room + kPrefetchBytes);
    return reinterpret_cast<RecordHeader*>(end - cursor.room);
  }

  // Call it before filling the record, since it waits for the thread's earlier writes to memory.
  uint64_t take_sequence() { return next_sequence_.fetch_add(1, std::memory_order_relaxed); }

  static void publish(ChunkCursor& cursor, size_t bytes) {
    cursor.room -= static_cast<uint32_t>(bytes);
    cursor.chunk->published.store(Chunk::kCapacity - cursor.room, std::memory_order_release);
  }

  void close(ChunkCursor& cursor);

  uint64_t next_sequence() const { return next_sequence_.load(std::memory_order_relaxed); }
  int64_t dropped() const { return dropped_.load(std::memory_order_relaxed); }

 private:
  friend class BufferReader;

  static constexpr uint32_t kPrefetchBytes = 256;

  // The writer's core holds these lines from its last reading, and the next record would wait for them.
  static void prepare_to_write(const std::byte* line) {
#ifdef __x86_64__
    asm("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
  }

  bool replace(ChunkCursor& cursor);

  alignas(64) std::atomic<uint64_t> next_sequence_;
  alignas(64) std::atomic<int64_t> dropped_;
  std::atomic<int64_t> waiting_bytes_;  // In closed chunks.
  std::array<std::atomic<uint64_t>, kChunks / 64> in_use_;
  std::array<Chunk, kChunks> chunks_;
};

// The writer's side.
class BufferReader {
 public:
  explicit BufferReader(Buffers& buffers) : buffers_(buffers) {}

  // The next record, valid until the following call. Null if it has not been published yet.
  const RecordHeader* next();

  // The sequence number that next() waits for.
  uint64_t awaited() const { return awaited_; }

  // Gives up on it, for a thread that was stopped between taking its number and publishing.
  void skip() { ++awaited_; }

 private:
  const RecordHeader* take_from(size_t chunk);
  void release_if_drained(size_t chunk);

  Buffers& buffers_;
  std::array<uint32_t, Buffers::kChunks> read_{}, known_published_{};
  size_t current_ = 0;
  uint64_t awaited_ = 0;
};

}  // namespace fastmon::shim
