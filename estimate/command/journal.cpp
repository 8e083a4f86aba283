#include "estimate/command/journal.h"

#include <algorithm>
#include <fstream>
#include <sstream>

namespace fastmon {
namespace {

void add_value_note(ValueUse& use, const std::string& word, std::string text) {
  if (word == "worst-case") use.worst_cases.insert(text);
  if (word == "read-flag") use.flags.insert(text);
  if (word == "read-count") use.counts.insert(text);
  if (word == "read-number") use.numbers.insert(text);
  if (word == "spread") use.spreads.insert(text);
  if (word == "overrode") use.overrode_masks = true;
  if (word == "doubt" && use.doubt.empty()) use.doubt = std::move(text);
}

void add_note(Journal& journal, std::istringstream line) {
  int64_t pid = 0;
  std::string word;
  line >> pid >> word;
  if (word == "cuda" && line >> journal.cuda) journal.latest_pytorch_pid = pid;
  if (word == "optimizer") journal.made_optimizer = true;
  if (word == "first-update" && journal.first_update_ns == 0) line >> journal.first_update_ns;
  if (word == "needs-hub") journal.needs_hub = true;
  if (word == "updated-twice") journal.updated_twice = true;
  if (word == "trains") line >> journal.models[pid].trained;
  if (IdleWeights idle; word == "idle" && line >> idle.parameters >> idle.unused >> idle.bytes)
    journal.models[pid].idle = idle;
  if (int64_t mark = 0, bytes = 0; word == "output-bytes" && line >> mark >> bytes)
    journal.models[pid].output_bytes[mark] = bytes;
  if (word == "launched") line >> journal.launched_world;
  if (word == "joined" || word == "spawned") line >> journal.joined_world;
  if (word == "spawned") journal.spawns_ranks = true;
  if (word == "failed") line >> journal.failures[pid];
  if (int rank = 0; word == "needs" && line >> rank) journal.needed_ranks.insert(rank);
  if (Transfer one{word == "sends"};
      (one.sends || word == "receives") && line >> one.job_peer >> one.group_size >> one.rank >> one.peer) {
    journal.transfers.push_back(one);
  }
  std::string text;
  std::getline(line >> std::ws, text);
  add_value_note(journal.models[pid].values, word, std::move(text));
}

}  // namespace

Journal read_journal(const std::filesystem::path& path) {
  constexpr std::string_view kNullGpu = "nullgpu: ";
  Journal journal;
  std::ifstream file(path);
  // A line without its end is still being written.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    if (!line.starts_with(kNullGpu)) {
      add_note(journal, std::istringstream(line));
      continue;
    }
    line.erase(0, kNullGpu.size());
    if (line.find("is not implemented") != std::string::npos &&
        std::ranges::count(journal.missing_calls, line) == 0)
      journal.missing_calls.push_back(line);
  }
  return journal;
}

}  // namespace fastmon
