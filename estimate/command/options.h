// What to estimate, and on what.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "estimate/guard/job_guard.h"

namespace fastmon {

// What a real card gives to others than the job's allocator.
struct Allowance {
  int64_t context_mib = 768;       // With the kernels that the libraries load.
  int64_t communicator_mib = 512;  // For each one of NCCL's that carries data.
};

struct EstimateOptions {
  std::vector<std::string> command;
  std::string card;               // As the driver spells it.
  std::optional<int> world_size;  // Otherwise torchrun's, or one process.
  std::optional<int> rank;        // Otherwise rank 0, and a rank of each other pipeline stage.
  Allowance allowance;
  int64_t least_steps = 0;
  double timeout_s = 1800;  // For each rank.
  GuardOptions guard;
  std::string variant;  // Words that change the values which the script reads; see variants.cpp.
};

}  // namespace fastmon
