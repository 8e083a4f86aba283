#include "analyzer/cli/run_watch.h"

#include <algorithm>
#include <ctime>

#include "analyzer/report/merge_run.h"

namespace fastmon {
namespace {

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

// A rank that hangs or dies leaves its trace as it was, so only its vitals would show the change.
bool may_live(const TraceFile& file, const FileOutcome& outcome) {
  const auto exited = [](const PackedRank& rank) { return rank.vitals.heartbeat.life == Life::kExited; };
  return file.header.source == Source::kShim &&
         (outcome.ranks.empty() || !std::ranges::all_of(outcome.ranks, exited));
}

}  // namespace

void refuse_pipes(const std::vector<std::string>& paths) {
  if (std::ranges::any_of(paths, is_pipe))
    throw std::invalid_argument(
        "a pipe cannot be followed, as it is read only once; name the traces' folder");
}

FileOutcome RunWatch::read(const TraceFile& file, std::map<std::string, Settled>& still_settled) {
  // The traces in one log share its path, and those of several nodes may.
  if (file.logged || file.reduced) return read_file(file, options_.step_kernel, nullptr);
  const auto known = settled_.find(file.path);
  const bool unchanged = known != settled_.end() && known->second.bytes == file.bytes &&
                         known->second.modified_ns == file.modified_ns;
  FileOutcome outcome = unchanged ? known->second.outcome : read_file(file, options_.step_kernel, nullptr);
  if (!file.logged && !may_live(file, outcome))
    still_settled[file.path] = {file.bytes, file.modified_ns, outcome};
  return outcome;
}

Report RunWatch::refresh() {
  const double began_s = cpu_seconds();
  RunFiles files = choose_files(find_run(paths_), paths_);
  std::map<std::string, Settled> still_settled;
  std::vector<FileOutcome> outcomes;
  outcomes.reserve(files.traces.size());
  for (TraceFile& file : files.traces) {
    file.latest_steps_only = reach_ == Reach::kLatestSteps;
    outcomes.push_back(read(file, still_settled));
  }
  settled_ = std::move(still_settled);
  Report report = merge_run(assemble_run(std::move(files), std::move(outcomes)), options_);
  last_cpu_s_ = cpu_seconds() - began_s;
  return report;
}

std::chrono::duration<double> RunWatch::pause(double interval_s) const {
  const double rest_for_work = reach_ == Reach::kWholeRun ? 30 : 4;
  return std::chrono::duration<double>(std::max(interval_s, rest_for_work * last_cpu_s_));
}

const Report& RunTotals::beside(const Report& latest, bool renew) {
  decltype(ranks_) ranks;
  for (const RankReport& rank : latest.ranks)
    ranks.emplace_back(rank.result.process.path, rank.status.state >= RankState::kFinished);
  if (!report_ || renew || ranks != ranks_ || std::chrono::steady_clock::now() >= due_) {
    report_.reset();  // A large run's is not held twice.
    report_ = watch_.refresh();
    ranks_ = std::move(ranks);
    due_ = std::chrono::steady_clock::now() + watch_.pause(0);
  }
  return *report_;
}

}  // namespace fastmon
