#include "analyzer/read/reduce/reduce.h"

#include <algorithm>
#include <set>

#include "analyzer/infer/hash.h"
#include "analyzer/read/load_run.h"
#include "analyzer/read/reduce/file_sharers.h"
#include "analyzer/read/reduce/message.h"
#include "fastmon/in_parallel.h"

namespace fastmon {
namespace {

// Each task with a share opens every file to choose the run, and more tasks than this would gain no time.
constexpr int kMostShares = 64;

// It depends on no other file, since those of a running job appear between two tasks' searches.
int share_of(const TraceFile& file, int shares) {
  const ProcessInfo& header = file.header;
  const uint64_t name = hash_of(std::hash<std::string>()(file.path), header.pid);
  return static_cast<int>((header.rank ? static_cast<uint64_t>(*header.rank) : name) %
                          static_cast<uint64_t>(shares));
}

// The traces here: those of the newest run, and the others, which a report only names.
struct NodeFiles {
  explicit NodeFiles(const std::vector<std::string>& paths) {
    std::vector<std::string> present;
    for (const std::string& path : paths) {
      try {
        expand_path(path);
        present.push_back(path);
      } catch (const InputError& error) {
        search.absent.push_back({path, error.what()});
      }
    }
    search.traces = 0;
    bool searched = false;
    try {
      FoundTraces found = paths.empty() || !present.empty() ? find_run(present) : FoundTraces{};
      searched = true;
      choose(std::move(found), paths);
    } catch (const InputError& error) {
      failure = error.what();
      // The search itself failed, as at the limit on files.
      if (!searched) search.notices.push_back({"missing_nodes", "On " + this_node() + ": " + failure});
    }
    if (!search.absent.empty()) failure = search.absent[0].reason;
  }

  void choose(FoundTraces found, const std::vector<std::string>& paths) {
    search = {std::ssize(found.traces), std::move(search.absent), found.skipped, found.notices};
    others = found.traces;
    newest = choose_files(std::move(found), paths).traces;
    std::set<std::pair<std::string_view, const LoggedTrace*>> chosen;
    for (const TraceFile& file : newest) chosen.emplace(file.path, file.logged.get());
    std::erase_if(others, [&](const TraceFile& file) {
      return chosen.contains({file.path, file.logged.get()});
    });
  }

  std::vector<TraceFile> newest, others;
  SearchOutcome search;
  std::string failure;
};

void send_traces(const NodeFiles& files, const std::function<bool(const TraceFile&)>& wanted,
                 const std::string& step_kernel, MessageWriter& writer) {
  constexpr size_t kFilesAtOnce = 64;
  std::vector<const TraceFile*> own;
  for (const TraceFile& file : files.newest) {
    if (wanted(file)) own.push_back(&file);
  }
  for (size_t first = 0; first < own.size(); first += kFilesAtOnce) {
    std::vector<FileOutcome> outcomes(std::min(kFilesAtOnce, own.size() - first));
    in_parallel(outcomes.size(), [&](size_t i) { outcomes[i] = read_file(*own[first + i], step_kernel); });
    for (size_t i = 0; i < outcomes.size(); ++i) writer.add(*own[first + i], outcomes[i]);
  }
  for (const TraceFile& file : files.others) {
    if (wanted(file)) writer.add(file, {.error = "its node has a newer run. Name this run's own folder"});
  }
}

}  // namespace

void reduce_traces(const std::vector<std::string>& paths, const std::string& step_kernel, std::FILE* out) {
  const TaskPlace place = find_task_place().value_or(TaskPlace{});
  const FileSharers sharers(place, paths);
  MessageWriter writer({this_node(), place.launch, place.node_list, place.index, place.count, step_kernel},
                       out);
  writer.flush();  // Names this node, in case it gets no further.

  // A task past the last share has work only if it stands in for the tasks that follow it, round to the
  // first.
  const int shares = std::min(place.count, kMostShares);
  if (place.index >= shares && !sharers.stands_in_for(0)) return writer.flush(SearchOutcome{});

  NodeFiles files(paths);
  // Its own share comes first, as that need not wait for the search for other tasks.
  const auto is_own = [&](const TraceFile& file) { return share_of(file, shares) == place.index; };
  const auto is_left_over = [&](const TraceFile& file) {
    return !is_own(file) && sharers.stands_in_for(share_of(file, shares));
  };
  send_traces(files, is_own, step_kernel, writer);
  send_traces(files, is_left_over, step_kernel, writer);
  writer.flush(files.search);
  // mpirun would end all tasks for one that fails.
  if (place.count == 1 && !files.failure.empty()) throw InputError(files.failure);
}

}  // namespace fastmon
