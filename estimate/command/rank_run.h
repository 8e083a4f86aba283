// One run of the job's command, as one rank.
#pragma once

#include <stdexcept>

#include "estimate/command/job_environment.h"
#include "estimate/command/journal.h"
#include "estimate/command/retry_watch.h"
#include "estimate/command/trace_watch.h"

namespace fastmon {

// The job cannot be judged. Its own error is on stderr already.
struct JobFailure : std::runtime_error {
  using runtime_error::runtime_error;

  bool after_refusal = false;   // It was refused memory, and did not ask again.
  bool overrode_masks = false;  // The worst case may be what it failed on.
};

class RankRun {
 public:
  // The guard, if there is one, outlives the job.
  RankRun(const EstimateOptions& options, const RunSetup& setup, JobGuard* guard);

  // Stops the job once it has shown enough. True when it is over. Throws JobFailure.
  bool poll();

  // It waits for something that will not come.
  void give_up(const std::string& reason);

  bool over() const { return over_; }
  double cpu_seconds() const { return process_.cpu_seconds(); }
  bool has_begun() const { return journal_.joined_world > 0 || !traces_.ranks().empty(); }
  const Journal& journal() const { return journal_; }
  std::vector<ObservedRank>& ranks() { return traces_.ranks(); }

 private:
  bool has_finished();
  bool has_shown_enough();
  void stop(const std::optional<RunEnd>& for_all = {});
  void stop_at_overflow(const std::string& overflow);
  void check_exit_codes(bool finished);
  [[noreturn]] void fail(const std::string& what);
  double seconds_since(std::chrono::steady_clock::time_point moment) const;

  const EstimateOptions& options_;
  const RunSetup setup_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<std::chrono::steady_clock::time_point> first_settled_;
  Journal journal_;
  TraceWatch traces_;
  JobGuard* guard_;
  RetryWatch retries_;
  JobProcess process_;
  bool over_ = false;
};

}  // namespace fastmon
