// Which trace is which rank, and which ranks are missing.
#pragma once

#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// Fills in the report's ranks and world size, and warns of whatever is absent or left out.
void number_ranks(std::vector<PackedRank> results, Report& report);

}  // namespace fastmon
