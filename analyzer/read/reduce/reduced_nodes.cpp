#include "analyzer/read/reduce/reduced_nodes.h"

#include <algorithm>

#include "analyzer/infer/figures/units.h"
#include "analyzer/infer/pack/codec.h"
#include "analyzer/read/choose_run.h"
#include "analyzer/read/input_error.h"
#include "analyzer/read/reduce/host_list.h"

namespace fastmon {
namespace {

constexpr size_t kMostNodesNamed = 8;
constexpr int kMostTasksListed = 1 << 20;

// Nodes may mount one folder under different paths, and have different files under one path.
std::string identity_of_reduced(const TraceFile& file) {
  const FileOutcome& outcome = file.reduced->outcome;
  pack::Packer key;
  if (outcome.ranks.empty()) return key.put(file.path).put(file.header).put(outcome.error).take();
  const PackedRank& first = outcome.ranks[0];
  ProcessInfo process = first.process;
  process.path.clear();
  return key.put(process).put(first.device.uuid).put(first.whole.start_ns).take();
}

// A process that began in the same second on the same host, with the same id.
std::string process_of(const ProcessInfo& process) {
  return pack::Packer().put(process.host).put(process.pid).put(process.base_ns).put(process.rank).take();
}

}  // namespace

std::string ReducedNodes::Node::name() const {
  if (!reducer) return "a node whose name did not arrive";
  return reducer->node + (reducer->tasks > 1 ? " (task " + std::to_string(reducer->task) + ")" : "");
}

bool ReducedNodes::add_line(std::string_view text) {
  const std::optional<CodedLineReader::Line> line = lines_.add(text);
  if (!line) return false;
  Node& node = nodes_[line->id.sender];
  std::optional<ReducerMessage> message = line->message ? parse_message(*line->message) : std::nullopt;
  if (!message) return true;
  node.reducer = std::move(message->sender);
  node.other_release = message->other_release;
  ++node.messages;
  if (message->search) {
    node.search = std::move(message->search);
    node.last_message = line->id.number;
  }
  for (TraceFile& file : message->traces) add_trace(std::move(file));
  return true;
}

// A running job's trace grows between two readings. Paths break a tie, so that the order of arrival does not.
void ReducedNodes::add_trace(TraceFile file) {
  const auto [kept, fresh] = traces_.try_emplace(identity_of_reduced(file), file);
  if (std::tie(file.bytes, kept->second.path) > std::tie(kept->second.bytes, file.path))
    kept->second = std::move(file);
}

void ReducedNodes::add_searches(FoundTraces& found) const {
  std::set<std::pair<std::string, std::string>> skipped, notices;
  std::map<std::string, size_t> absences;
  size_t searches = 0;
  for (const auto& [id, node] : nodes_) {
    searches += !node.search || node.search->traces ? 1 : 0;
    if (!node.search) continue;
    for (const SkippedFile& file : node.search->skipped) skipped.emplace(file.path, file.reason);
    for (const Notice& notice : node.search->notices) notices.emplace(notice.code, notice.message);
    for (const SkippedFile& path : node.search->absent) ++absences[path.reason];
  }
  // A node may lack a path that others have, but one that all lack is a mistake.
  for (const auto& [reason, count] : absences) {
    if (count >= searches && found.notices.empty()) throw InputError("On every node: " + reason);
  }
  for (const auto& [path, reason] : skipped) found.skipped.push_back({path, reason});
  for (const auto& [code, message] : notices) found.notices.push_back({code, message});
}

void ReducedNodes::note_missing_tasks(std::vector<Notice>& notices) const {
  std::map<std::pair<std::string, int>, std::vector<const Reducer*>> launches;
  for (const auto& [id, node] : nodes_) {
    if (node.reducer) launches[{node.reducer->launch, node.reducer->tasks}].push_back(&*node.reducer);
  }
  for (const auto& [launch, heard] : launches) {
    const int tasks = std::clamp(launch.second, 1, kMostTasksListed);
    const std::vector<std::string> listed = expand_host_list(heard[0]->node_list, static_cast<size_t>(tasks));
    std::set<std::string> silent_nodes(listed.begin(), listed.end());
    std::set<int> present;
    for (const Reducer* reducer : heard) {
      silent_nodes.erase(reducer->node);
      present.insert(reducer->task);
    }
    std::vector<int> silent;
    for (int task = 0; task < tasks; ++task) {
      if (!present.contains(task)) silent.push_back(task);
    }
    if (silent.empty()) continue;
    const std::string which = (silent.size() == 1 ? "task " : "tasks ") + format_ranges(silent) + " of " +
                              std::to_string(launch.second);
    notices.push_back(
        {"missing_nodes",
         "Nothing came from " +
             (silent_nodes.empty() ? which : list_some(silent_nodes, kMostNodesNamed) + " (" + which + ")") +
             ", so traces may be missing. Look for the launcher's errors."});
  }
}

void ReducedNodes::note_lost_output(std::vector<Notice>& notices) const {
  std::set<std::string> cut_off, other_release;
  for (const auto& [id, node] : nodes_) {
    if (!node.is_whole()) (node.other_release ? other_release : cut_off).insert(node.name());
  }
  if (!cut_off.empty()) {
    notices.push_back({"cut_off_nodes", "The output of " + list_some(cut_off, kMostNodesNamed) +
                                            " is cut off or damaged, so traces may be missing."});
  }
  if (!other_release.empty()) {
    notices.push_back({"missing_nodes", "The output of " + list_some(other_release, kMostNodesNamed) +
                                            " is from another release of fastmon, and is left out. Reduce "
                                            "and report with the same one."});
  }
}

// A node that took no part in the job is no loss, so this is said only where ranks may be missing.
void ReducedNodes::note_empty_nodes(std::vector<Notice>& notices) const {
  std::set<std::string> empty;
  for (const auto& [id, node] : nodes_) {
    if (node.search && node.search->traces == 0) empty.insert(node.name());
  }
  if (empty.empty()) return;
  std::map<int, std::set<int>> members;  // By the size of the job or the communicator.
  for (const auto& [identity, file] : traces_) {
    for (const PackedRank& rank : file.reduced->outcome.ranks) {
      const ProcessInfo& process = rank.process;
      if (process.rank && process.world_size) members[*process.world_size].insert(*process.rank);
      for (const Communicator& group : rank.communicators) members[group.size].insert(group.rank);
    }
  }
  if (!members.empty() && std::ssize(members.rbegin()->second) >= members.rbegin()->first) return;
  notices.push_back({"missing_nodes", "No traces were found on " + list_some(empty, kMostNodesNamed) + "."});
}

void ReducedNodes::add_traces(FoundTraces& found) {
  note_missing_tasks(found.notices);
  note_lost_output(found.notices);
  add_searches(found);
  note_empty_nodes(found.notices);

  std::set<std::string> at_hand;
  for (size_t i = 0; i < found.traces.size() && !traces_.empty(); ++i) {
    if (found.traces[i].header.source == Source::kShim) at_hand.insert(process_of(found.traces[i].header));
  }
  const auto first = std::ssize(found.traces);
  for (auto& [identity, file] : std::exchange(traces_, {})) {
    if (!at_hand.contains(process_of(file.header))) found.traces.push_back(std::move(file));
  }
  std::ranges::stable_sort(found.traces.begin() + first, found.traces.end(), {}, &TraceFile::path);
}

}  // namespace fastmon
