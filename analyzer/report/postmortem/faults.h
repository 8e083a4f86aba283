// A CUDA or NCCL error, or a failed allocation, that a rank did not get over.
#pragma once

#include <optional>

#include "analyzer/report/postmortem/deaths.h"

namespace fastmon::postmortem {

struct Fault {
  Rank rank = nullptr;
  int64_t time_ns = 0;  // On the hosts' common clock.
  bool nccl = false;    // Which a peer's death or hang causes too.
  Diagnosis diagnosis;
  Ranks others;  // All that had one.
};

// The earliest CUDA error or failed allocation of any rank, unless an NCCL error came clearly before it.
std::optional<Fault> find_fault(const Ranks& ranks, const Deaths& deaths);

// A rank that skips the batch for which it had no memory falls out of step with the others.
void mention_caught_oom(Diagnosis& hang, const Ranks& ranks);

// Warns of faults after which a rank did no more work, and yet exited with 0.
void warn_of_faults_before_clean_exit(const Ranks& ranks, std::vector<Warning>& warnings);

}  // namespace fastmon::postmortem
