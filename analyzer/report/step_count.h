// How many steps the job took, and how sure that is.
#pragma once

#include "analyzer/report/report.h"

namespace fastmon {

inline constexpr const char* kUpdatesNotCounted = "the release that wrote the trace did not count updates";

// False for steps that release 0.1.0 stored.
bool counts_updates(const RankFacts& rank);

// Sets `steps` and `updates_per_step`.
void count_steps(Report& report);

}  // namespace fastmon
