// Packed ranks.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "analyzer/infer/pack/codec.h"
#include "tests/report/made_up_job.h"

namespace fastmon {
namespace {

struct Everything {
  int64_t low = 0;
  uint64_t high = 0;
  double real = 0;
  std::string text;
  std::optional<std::vector<std::string>> words;
  std::variant<int16_t, std::string> either;
  std::map<int, std::array<int64_t, 2>> table;

  bool operator==(const Everything&) const = default;
};

const std::vector<Everything> kValues = {
    {INT64_MIN, UINT64_MAX, -0.1, std::string("a\0b", 3), {{"x", "x", ""}}, "text", {{-1, {1, 2}}, {7, {}}}},
    {},
    {INT64_MAX, 1, 1e300, "", std::vector<std::string>(), int16_t{-5}}};

TEST(Codec, KeepsEveryKindOfValue) {
  const std::string bytes = pack::bytes_of(kValues);
  EXPECT_EQ(pack::Unpacker(bytes).next<std::vector<Everything>>(), kValues);
}

TEST(Codec, RefusesBytesThatAreCutOff) {
  const std::string bytes = pack::bytes_of(kValues);
  for (size_t size = 0; size < bytes.size(); ++size) {
    pack::Unpacker cut(std::string_view(bytes).substr(0, size));
    EXPECT_THROW(cut.next<std::vector<Everything>>(), std::runtime_error) << size;
  }
}

void expect_like_a_vector(size_t count) {
  std::mt19937_64 random(count);
  std::vector<LaneRun> runs(count);
  for (LaneRun& run : runs) run.end_ns = static_cast<int64_t>(random()) >> (random() % 64);
  const PackedList<LaneRun> packed(runs);
  ASSERT_EQ(packed.size(), count);
  size_t seen = 0;
  for (const LaneRun& run : packed) EXPECT_EQ(run.end_ns, runs.at(seen++).end_ns);
  EXPECT_EQ(seen, count);
  auto cursor = packed.begin();
  for (size_t i = 0; i < count; ++i) {
    const size_t index = random() % count;
    EXPECT_EQ(packed[index].end_ns, runs[index].end_ns);
    EXPECT_EQ(cursor.seek(index).end_ns, runs[index].end_ns);
  }
}

TEST(PackedList, ReadsLikeAVectorInMemoryAndFromDisk) {
  for (const size_t count : {0, 1, 63, 64, 65, 200}) expect_like_a_vector(count);
  const size_t budget = pack::StoredBytes::set_budget(0);
  EXPECT_TRUE(pack::StoredBytes("bytes").spilled());
  for (const size_t count : {1, 64, 200}) expect_like_a_vector(count);
  pack::StoredBytes::set_budget(budget);
}

TEST(Matching, GoesByNumberWhereOneRankMergedItsOldSteps) {
  const auto late = [](int rank, int step) { return (rank == 1 ? 1 + step % 7 : 0) * kMs; };
  LoadedRun run = MadeUpJob{.ranks = 2, .steps = 42, .idle_ns = late}.run();
  for (size_t i = 0; i < 9; ++i) {
    run.ranks[1].steps[i].merged = true;
    run.ranks[1].steps[i].collectives.clear();
  }
  const CollectiveRow row = merge_run(run).collectives.at(0);
  EXPECT_NEAR(row.calls, 1, 1e-9);
  EXPECT_NEAR(value_of(row.bus_bytes_per_s), 300e6 / 0.003, 1);
}

}  // namespace
}  // namespace fastmon
