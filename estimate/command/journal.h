// What a job's Python processes and the null GPU have told the command. estimate/fastmon_estimate writes it.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "estimate/command/value_use.h"

namespace fastmon {

// A send or a receive of the script's own.
struct Transfer {
  bool sends = false;
  int job_peer = 0;
  int group_size = 0, rank = 0, peer = 0;  // Within its process group.
};

// Weights that an optimizer holds, and that have had no gradient.
struct IdleWeights {
  int64_t parameters = 0;
  int64_t unused = 0;  // Of those, what no forward pass has read either.
  int64_t bytes = 0;   // That their gradients and optimizer state would take.
};

// What PyTorch says of one process's model. 0: nothing.
struct ModelFacts {
  int64_t trained = 0;  // The parameters that its optimizers hold.
  IdleWeights idle;
  ValueUse values;
  std::map<int64_t, int64_t>
      output_bytes;  // That its operators had written, by marks in the script's course.
};

struct Journal {
  std::string cuda;  // The release that PyTorch was built for, or "none". Empty before it is imported.
  bool made_optimizer = false, updated_twice = false;
  int64_t first_update_ns = 0;  // On the steady clock.
  bool needs_hub = false;       // The Hugging Face Hub's client has found itself offline.
  int launched_world = 0;       // torchrun's.
  int joined_world = 0;
  bool spawns_ranks = false;   // The script starts its own.
  std::set<int> needed_ranks;  // It waits for an object from these.
  std::vector<Transfer> transfers;
  std::map<int64_t, int> failures;       // Exit codes by process.
  std::map<int64_t, ModelFacts> models;  // By process.
  int64_t latest_pytorch_pid = 0;
  std::vector<std::string> missing_calls;  // As the null GPU put it.
};

Journal read_journal(const std::filesystem::path& path);

}  // namespace fastmon
