// Packed ranks, and how a task finds its place in a job.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "analyzer/gather/task_place.h"
#include "analyzer/pack/codec.h"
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

using Variables = std::map<std::string, std::string>;

std::optional<TaskPlace> place_in(Variables variables) {
  return task_place_in([&](const char* name) { return variables[name]; });
}

Variables slurm_step(Variables more) {
  more.insert({{"SLURM_JOB_ID", "41"}, {"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "2"}, {"SLURM_NTASKS", "8"}});
  return more;
}

TEST(TaskPlace, IsNoneInABatchScriptAnInteractiveShellOrASingleTask) {
  EXPECT_FALSE(place_in({}));
  EXPECT_FALSE(place_in(slurm_step({{"SLURM_STEP_ID", ""}})));
  EXPECT_FALSE(place_in(slurm_step({{"SLURM_STEP_ID", "4294967290"}})));
  EXPECT_FALSE(place_in(slurm_step({{"SLURM_PTY_PORT", "40000"}})));
  EXPECT_FALSE(place_in(slurm_step({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}})));
}

using Hosts = std::vector<std::string>;

Hosts hosts_in(Variables variables) {
  return place_in(std::move(variables)).value_or(TaskPlace{.hosts = {"none"}}).hosts;
}

TEST(TaskPlace, FindsTheFirstNodeOfASlurmStep) {
  const auto hosts = [](const char* list) { return hosts_in(slurm_step({{"SLURM_STEP_NODELIST", list}})); };
  EXPECT_EQ(hosts("gpu-7"), Hosts{});
  EXPECT_EQ(hosts("gpu-7,gpu-9"), Hosts{"gpu-7"});
  EXPECT_EQ(hosts("n[008-011,020]"), Hosts{"n008"});
  EXPECT_EQ(hosts("rack[3,5]-n[01-16],spare"), Hosts{"rack3-n01"});
}

TEST(TaskPlace, PrefersMpirunToTheStepThatStartedItsDaemons) {
  const Variables task =
      slurm_step({{"OMPI_COMM_WORLD_RANK", "5"},
                  {"OMPI_COMM_WORLD_SIZE", "16"},
                  {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                  {"OMPI_MCA_orte_hnp_uri", "91.0;tcp://192.0.2.1,192.0.2.9:5000;tcp6://[::1]:1"},
                  {"OMPI_MCA_orte_node_regex", "login,node[2:1-4]@0(5)"}});
  EXPECT_EQ(place_in(task).value_or(TaskPlace{}).index, 5);
  EXPECT_EQ(hosts_in(task), (Hosts{"192.0.2.1", "192.0.2.9", "node01"}));
}

TEST(TaskPlace, RefusesBadSettings) {
  for (const char* address : {":80", "host:", "host:70000", "host:x"})
    EXPECT_THROW(place_in(slurm_step({{"FASTMON_GATHER_ADDRESS", address}})), std::invalid_argument)
        << address;
  for (const char* wait : {"0", "soon", "nan", "1e9"})
    EXPECT_THROW(place_in(slurm_step({{"FASTMON_GATHER_WAIT", wait}})), std::invalid_argument) << wait;
}

}  // namespace
}  // namespace fastmon
