// Runs a job on the null GPU: one rank, and then each other that holds a pipeline stage.
#pragma once

#include "estimate/command/job_environment.h"
#include "estimate/command/trace_watch.h"
#include "estimate/guard/scratch.h"

namespace fastmon {

struct SimulatedJob {
  std::vector<ObservedRank> ranks;  // Never empty.
  std::vector<Notice> caveats;
};

// Throws JobFailure or Interrupted, and leaves no process or file behind either way.
class Simulator {
 public:
  SimulatedJob run(const EstimateOptions& options) const;

 private:
  ProcessKeeper keeper_;  // First, so that no signal ends the command while the folder exists.
  ScratchFolder session_;
};

}  // namespace fastmon
