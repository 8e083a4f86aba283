// The guard of one run: tells it how far the job is, and when a job that it holds may be killed.
#pragma once

#include <atomic>

#include "analyzer/estimate/job_environment.h"
#include "analyzer/estimate/trace_watch.h"
#include "analyzer/guard/job_guard.h"

namespace fastmon {

class RunGuard {
 public:
  RunGuard(const EstimateOptions& options, const RunFolders& folders);

  void confine();  // In the child.
  void serve();

  // True once the job waits before a save, and its trace has caught up with it.
  bool watch(const TraceWatch& traces);

  // When the job is dead.
  std::vector<Notice> finish();

 private:
  using Clock = std::chrono::steady_clock;

  JobProgress progress() const;

  const RunFolders folders_;
  const int64_t least_steps_;
  std::atomic<int64_t> traced_updates_ = 0;
  std::optional<Clock::time_point> held_since_;
  Clock::time_point grew_at_;
  uintmax_t trace_bytes_ = 0;
  std::optional<JobGuard> guard_;  // Last, as its thread reads the others.
};

}  // namespace fastmon
