// Steps that one rank's trace shows as ordinary, and that the job as a whole shows not to be. They are marked
// as partial, so no average has them.
#pragma once

#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// Where a rank waited while another saved a checkpoint or evaluated.
void mark_waits_for_pauses(std::vector<RankReport>& ranks);

// How many of those the rank has. Its kernels' totals include them.
size_t waits_for_pauses(const PackedRank& rank);

// An error or a failed allocation stopped it in its first step or before.
bool failed_in_first_step(const RankFacts& rank);

// In a first pass that never ends, the model's layers repeat as steps would.
void mark_layers_of_a_failed_pass(std::vector<RankReport>& ranks);

}  // namespace fastmon
