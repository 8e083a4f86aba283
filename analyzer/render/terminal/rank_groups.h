// Groups similar ranks, so that any number of them fits in a few rows.
#pragma once

#include <set>
#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

using RankGroup = std::vector<const RankReport*>;

// At most `most` groups, in order of their first rank. Ranks for which there is no room are in none.
// `marked` ranks share a group only with each other.
std::vector<RankGroup> group_ranks(const std::vector<RankReport>& ranks, const std::set<int>& marked,
                                   size_t most);

double share_of(const RankReport& rank, double TimeSplit::*part);

}  // namespace fastmon
