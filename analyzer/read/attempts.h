// Tells the attempts of a restarted job apart.
#pragma once

#include <vector>

#include "analyzer/infer/pack/packed_rank.h"

namespace fastmon {

// Oldest first. Each process's `attempt` becomes that of its group.
std::vector<std::vector<PackedRank>> split_attempts(std::vector<PackedRank> ranks);

}  // namespace fastmon
