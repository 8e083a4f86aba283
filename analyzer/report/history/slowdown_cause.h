// Which ranks, and which of their work, took the time that a job's steps gained.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// Numbers of steps, counted from 0: [from, start) were fast, and [start, end) slow.
struct SlowSteps {
  int64_t from = 0, start = 0, end = 0;
  double before_s = 0, after_s = 0;
  double work_ratio = 1;  // The job's work in a slow step over that in a fast one.
  double lost_s = 0;
};

enum class SlowWork : uint8_t { kKernels, kCopies, kInput, kHost, kLaunches, kCommunication, kUnknown };

struct SlowdownCause {
  SlowWork work = SlowWork::kUnknown;
  std::vector<const RankReport*> ranks;  // The worst first. None where all changed alike.
  double before_s = 0, after_s = 0;      // That work in a step of the worst rank.
  std::string code;                      // For programs.
  std::string what;                      // Such as "matrix kernels".
  std::string remark;                    // A sentence on what else changed, if anything.
};

SlowdownCause find_slowdown_cause(const std::vector<RankReport>& ranks, const SlowSteps& slow);

}  // namespace fastmon
