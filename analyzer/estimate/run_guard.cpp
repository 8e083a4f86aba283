#include "analyzer/estimate/run_guard.h"

#include <algorithm>
#include <utility>

#include "analyzer/estimate/journal.h"
#include "analyzer/guard/trackers.h"

namespace fastmon {
namespace {

constexpr int64_t kStepsToStopAt = 2;  // The second is the first that starts with the optimizer's state.
constexpr std::chrono::seconds kQuietTime{1}, kLongestHold{10};

}  // namespace

RunGuard::RunGuard(const EstimateOptions& options, const RunFolders& folders)
    : folders_(folders), least_steps_(std::max(options.least_steps, kStepsToStopAt)) {
  if (!options.unguarded)
    guard_.emplace(GuardOptions{options.command, folders.session, [this] { return progress(); }});
}

void RunGuard::confine() {
  switch_trackers_off(folders_.session);
  if (guard_) guard_->confine();
}

void RunGuard::serve() {
  if (guard_) guard_->serve();
}

// The trace lags behind the job, so PyTorch's own word comes first.
JobProgress RunGuard::progress() const {
  const Journal journal = read_journal(folders_.journal());
  if (traced_updates_ >= least_steps_ || (journal.updated_twice && least_steps_ == kStepsToStopAt))
    return JobProgress::kEnough;
  const bool started =
      journal.cuda.empty() ? !std::filesystem::is_empty(folders_.traces()) : journal.used_device;
  return started ? JobProgress::kEarly : JobProgress::kNotStarted;
}

bool RunGuard::watch(const TraceWatch& traces) {
  for (const ObservedRank& rank : traces.ranks()) {
    // Its last step may not be whole.
    if (updates_weights(rank.result)) traced_updates_ = std::ssize(rank.result.steps) - 1;
  }
  if (!guard_ || !guard_->stopped_at()) return false;
  const Clock::time_point now = Clock::now();
  if (!held_since_) held_since_ = grew_at_ = now;
  if (const uintmax_t bytes = traces.bytes(); std::exchange(trace_bytes_, bytes) != bytes) grew_at_ = now;
  return now - grew_at_ > kQuietTime || now - *held_since_ > kLongestHold;
}

std::vector<Notice> RunGuard::finish() {
  std::vector<Notice> notices;
  if (!guard_) return notices;
  for (std::string& note : guard_notes(guard_->finish())) notices.push_back({"guard", std::move(note)});
  return notices;
}

}  // namespace fastmon
