#include "shim/record/buffers.h"

#include <gtest/gtest.h>

#include <memory>
#include <mutex>
#include <thread>

namespace fastmon::shim {
namespace {

class BuffersTest : public testing::Test {
 protected:
  bool put(ChunkCursor& chunk, int64_t value, size_t bytes) {
    RecordHeader* record = buffers_->reserve(chunk, bytes);
    if (record == nullptr) return false;
    *record = {
        .sequence = buffers_->take_sequence(), .unix_ns = value, .bytes = static_cast<uint16_t>(bytes)};
    Buffers::publish(chunk, bytes);
    return true;
  }

  std::unique_ptr<Buffers> buffers_ = std::make_unique<Buffers>();
  BufferReader reader_{*buffers_};
};

TEST_F(BuffersTest, ThreadsThatTakeTurnsAreReadInThatOrder) {
  constexpr int64_t kRecords = 80'000;
  std::mutex turn;
  int64_t next = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      ChunkCursor chunk;
      for (int64_t i = 0; i < kRecords / 4; ++i) {
        const std::lock_guard lock(turn);
        EXPECT_TRUE(put(chunk, next, 24 + next % 16 * 8));
        ++next;
      }
      buffers_->close(chunk);
    });
  }
  for (int64_t expected = 0; expected < kRecords;) {
    if (const RecordHeader* record = reader_.next()) {
      ASSERT_EQ(record->unix_ns, expected++);
    } else {
      std::this_thread::yield();
    }
  }
}

TEST_F(BuffersTest, DropsAndCountsWhenFullThenRecovers) {
  ChunkCursor chunk;
  int64_t kept = 0;
  while (put(chunk, kept, 30'000)) ++kept;
  EXPECT_FALSE(put(chunk, -1, 24));
  EXPECT_NEAR(kept * 30'000, Buffers::kMostWaitingBytes, Chunk::kCapacity);
  EXPECT_EQ(buffers_->dropped(), 2);

  for (int64_t i = 0; i < kept; ++i) ASSERT_EQ(reader_.next()->unix_ns, i);
  EXPECT_EQ(reader_.next(), nullptr);
  ASSERT_TRUE(put(chunk, 77, 24));
  EXPECT_EQ(reader_.next()->unix_ns, 77);
}

TEST_F(BuffersTest, HundredsOfThreadsThatWriteLittleLoseNothing) {
  std::vector<ChunkCursor> threads(600);
  for (ChunkCursor& chunk : threads) EXPECT_TRUE(put(chunk, 0, 64));
  EXPECT_EQ(buffers_->dropped(), 0);
}

TEST_F(BuffersTest, ARecordThatWasPassedOverStillArrives) {
  ChunkCursor early, late;
  put(early, 1, 24);
  put(late, 2, 24);
  reader_.skip();
  EXPECT_EQ(reader_.next()->unix_ns + reader_.next()->unix_ns, 3);
  EXPECT_EQ(reader_.awaited(), 2);
}

}  // namespace
}  // namespace fastmon::shim
