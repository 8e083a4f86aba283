// Turns NCCL calls into runs, numbered so that they match across ranks.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "analyzer/infer/rank_result.h"

namespace fastmon {

class CollectiveRuns {
 public:
  void add(const Communicator& communicator) { sizes_[communicator.id] = communicator.size; }

  // Appends one run for each communicator that a call, or a group of calls, used.
  void add_group(std::span<const Collective> calls, std::vector<CollectiveRun>& runs);

  // A communication kernel whose call was not seen.
  CollectiveRun unexplained(CollectiveKind kind);

 private:
  CollectiveRun run_of(std::span<const Collective> calls, uint32_t communicator);

  std::unordered_map<uint32_t, int32_t> sizes_;
  std::unordered_map<uint64_t, int64_t> sequences_;
};

}  // namespace fastmon
