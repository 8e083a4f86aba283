// The lines that `fastmon reduce` writes, and how a task finds its place in a launch.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <sstream>

#include "analyzer/read/reduce/coded_lines.h"
#include "analyzer/read/reduce/host_list.h"
#include "analyzer/read/reduce/task_place.h"

namespace fastmon {
namespace {

using Words = std::vector<std::string>;

// Without their marker.
Words coded_lines_of(const std::string& message) {
  char* text = nullptr;
  size_t size = 0;
  std::FILE* out = open_memstream(&text, &size);
  write_coded_lines({7, 1}, message, out);
  std::fclose(out);
  std::istringstream in({text, size});
  std::free(text);
  Words lines;
  for (std::string line; std::getline(in, line);) lines.push_back(line.substr(kCodedLineMarker.size()));
  return lines;
}

Words messages_in(const Words& lines) {
  CodedLineReader reader;
  Words messages;
  for (const std::string& text : lines) {
    if (const auto line = reader.add(text); line && line->message) messages.push_back(*line->message);
  }
  return messages;
}

TEST(CodedLines, GiveTheMessageOnceInAnyOrderWithEveryThirdLineDamaged) {
  std::mt19937 random(1);
  for (const size_t size : {1, 155, 156, 157, 2000, 4991, 4992, 4993, 50'000}) {
    std::string message(size, '\0');
    std::ranges::generate(message, [&] { return static_cast<char>(random()); });
    Words lines = coded_lines_of(message);
    for (size_t i = size % 3; i < lines.size(); i += 3) lines[i][random() % lines[i].size()] ^= 1;
    const Words once = lines;
    lines.insert(lines.end(), once.begin(), once.end());
    std::ranges::shuffle(lines, random);
    EXPECT_EQ(messages_in(lines), Words{message}) << size;
  }
}

TEST(CodedLines, GiveNothingWhereHalfIsLost) {
  Words lines = coded_lines_of(std::string(20'000, 'x'));
  lines.resize(lines.size() / 2);
  EXPECT_EQ(messages_in(lines), Words{});
}

TEST(HostList, IsExpandedAsScontrolDoes) {
  EXPECT_EQ(expand_host_list("gpu-7,gpu-9", 9), (Words{"gpu-7", "gpu-9"}));
  EXPECT_EQ(expand_host_list("n[008-010,20]", 9), (Words{"n008", "n009", "n010", "n20"}));
  EXPECT_EQ(expand_host_list("r[3,5]-n[9-10],x", 9), (Words{"r3-n9", "r3-n10", "r5-n9", "r5-n10", "x"}));
  EXPECT_EQ(expand_host_list("n[0-4000000000][0-4000000000]", 2), (Words{"n00", "n01"}));
  EXPECT_EQ(expand_host_list("n[1", 2), Words{"n[1"});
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

TEST(TaskPlace, PrefersMpirunToTheStepThatStartedItsDaemons) {
  const Variables task = slurm_step({{"OMPI_COMM_WORLD_RANK", "5"}, {"OMPI_COMM_WORLD_SIZE", "16"}});
  EXPECT_EQ(place_in(task).value_or(TaskPlace{}).index, 5);
}

}  // namespace
}  // namespace fastmon
