// What a profiler in the job means for the steps of all its ranks.
#pragma once

#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// Ranks wait for one that profiles itself, so their steps of that time are marked like its own. A rank that
// has no other steps keeps them in its averages.
void spread_profiled_steps(std::vector<RankReport>& ranks);

// Whether all the rank's averaged steps were slowed by a profiler.
bool profiled_throughout(const RankFacts& rank);

// The number of steps that waited for another rank's profiler. The rank's totals of kernels and shapes still
// include them.
size_t steps_held_up(const PackedRank& rank);

}  // namespace fastmon
