// Ends a job that writes more than the scratch folder may hold.
#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>

#include "estimate/guard/family.h"

namespace fastmon::guard {

// The call that it ends gets no answer, as the job is about to be killed.
struct ScratchFull {};

class ScratchLimit {
 public:
  // Without `bytes`, it is the default or half of the free space.
  ScratchLimit(std::filesystem::path folder, int64_t bytes, const Family& family);

  // Before the guard itself writes that much for the job's `file`. Throws ScratchFull.
  void claim(int64_t bytes, const std::string& file);

  // Measures the folder, and kills the job if it is too large. Call it on a thread that then ends.
  bool enforce();

  // Once it has killed the job: why, as in "the script was stopped when…".
  bool reached() const { return reached_; }
  std::string reason() const;

 private:
  const std::filesystem::path folder_;
  const Family& family_;
  int64_t most_bytes_;
  std::atomic<int64_t> used_bytes_ = 0;
  std::atomic<bool> overdrawn_ = false, reached_ = false;
  std::vector<pid_t> processes_;  // Listing them costs more than measuring the folder.
  std::chrono::steady_clock::time_point listed_;
  std::string file_;  // That overdrew it. Written once, before `overdrawn_`.
};

}  // namespace fastmon::guard
