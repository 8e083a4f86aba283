#include "shim/record/buffers.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace fastmon::shim {

void Buffers::close(ChunkCursor& cursor) {
  Chunk* chunk = std::exchange(cursor, {}).chunk;
  if (chunk == nullptr) return;
  waiting_bytes_.fetch_add(chunk->published.load(std::memory_order_relaxed), std::memory_order_relaxed);
  chunk->closed.store(true, std::memory_order_release);
}

bool Buffers::replace(ChunkCursor& cursor) {
  close(cursor);
  const bool has_room = waiting_bytes_.load(std::memory_order_relaxed) < kMostWaitingBytes;
  for (size_t word = 0; has_room && word < in_use_.size(); ++word) {
    uint64_t used = in_use_[word].load(std::memory_order_relaxed);
    while (used != ~uint64_t{0}) {
      const int bit = std::countr_one(used);
      if (in_use_[word].compare_exchange_weak(used, used | uint64_t{1} << bit, std::memory_order_acquire)) {
        cursor = {&chunks_[word * 64 + bit], Chunk::kCapacity};
        return true;
      }
    }
  }
  dropped_.fetch_add(1, std::memory_order_relaxed);
  return false;
}

const RecordHeader* BufferReader::next() {
  if (const RecordHeader* record = take_from(current_)) return record;
  for (size_t word = 0; word < buffers_.in_use_.size(); ++word) {
    for (uint64_t used = buffers_.in_use_[word].load(std::memory_order_relaxed); used != 0;
         used &= used - 1) {
      current_ = word * 64 + std::countr_zero(used);
      if (const RecordHeader* record = take_from(current_)) return record;
      release_if_drained(current_);
    }
  }
  return nullptr;
}

const RecordHeader* BufferReader::take_from(size_t index) {
  const Chunk& chunk = buffers_.chunks_[index];
  // The count is read as seldom as possible, since each read takes its cache line from the job's thread.
  if (read_[index] == known_published_[index]) {
    known_published_[index] = chunk.published.load(std::memory_order_acquire);
    if (read_[index] == known_published_[index]) return nullptr;
  }
  const auto* record = reinterpret_cast<const RecordHeader*>(chunk.bytes + read_[index]);
  if (record->sequence > awaited_) return nullptr;
  if (record->sequence == awaited_) ++awaited_;
  read_[index] += record->bytes;
  // The records are in the cache of another core.
  constexpr uint32_t kAheadBytes = 512;
  __builtin_prefetch(chunk.bytes + std::min(read_[index] + kAheadBytes, known_published_[index] - 1));
  return record;
}

void BufferReader::release_if_drained(size_t index) {
  Chunk& chunk = buffers_.chunks_[index];
  if (!chunk.closed.load(std::memory_order_acquire)) return;
  if (read_[index] != chunk.published.load(std::memory_order_relaxed)) return;
  buffers_.waiting_bytes_.fetch_sub(read_[index], std::memory_order_relaxed);
  read_[index] = known_published_[index] = 0;
  chunk.published.store(0, std::memory_order_relaxed);
  chunk.closed.store(false, std::memory_order_relaxed);
  buffers_.in_use_[index / 64].fetch_and(~(uint64_t{1} << index % 64), std::memory_order_release);
}

}  // namespace fastmon::shim
