// The ranks that the others wait for.
#pragma once

#include "analyzer/merge/collectives.h"

namespace fastmon {

// Costliest first. Nothing where too few steps could be compared across ranks.
std::optional<std::vector<Straggler>> find_stragglers(const std::vector<Meeting>& meetings,
                                                      const std::vector<RankReport>& ranks);

}  // namespace fastmon
