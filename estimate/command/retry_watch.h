// Notices a job that does nothing but try, again and again, to reach a server that the guard keeps it from.
#pragma once

#include <chrono>
#include <cstdint>
#include <utility>

#include "estimate/command/processes.h"

namespace fastmon {

class RetryWatch {
 public:
  // A library that gives up and turns to its cache has the time for that.
  bool is_stuck(int64_t refusals, const JobProcess& job) {
    constexpr std::chrono::seconds kPeriod(30);
    constexpr double kIdleCpuSeconds = 3;
    if (refusals == refusals_) return false;
    refusals_ = refusals;
    const Clock::time_point now = Clock::now();
    if (since_ && now - *since_ < kPeriod) return false;
    const double before = std::exchange(cpu_seconds_, job.cpu_seconds());
    return std::exchange(since_, now).has_value() && cpu_seconds_ - before < kIdleCpuSeconds;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Clock::time_point> since_;
  int64_t refusals_ = 0;
  double cpu_seconds_ = 0;
};

}  // namespace fastmon
