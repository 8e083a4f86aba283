// Which part of a training step a thread was in, as far as the recorded ops tell.
#pragma once

#include <unordered_map>
#include <vector>

#include "analyzer/read/imported/submissions.h"

namespace fastmon {

class Phases {
 public:
  // The recording's spans must be in order of time.
  Phases(const Recording& recording, const std::vector<Submission>& submissions);

  Phase at(uint32_t thread, int64_t time_ns) const;
  bool in_matmul_gradient(uint32_t thread, int64_t time_ns) const;

 private:
  struct Thread {
    std::vector<Interval> backward, matmul_gradients, optimizer;  // Sorted and apart.
    bool only_backward = false;
  };

  std::unordered_map<uint32_t, Thread> threads_;
};

}  // namespace fastmon
