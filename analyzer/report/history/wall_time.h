// Splits a run's wall time into start-up, steps, pauses, hangs and restarts.
#pragma once

#include <span>

#include "analyzer/report/report.h"

namespace fastmon {

// `report` is of that attempt alone, and has its diagnoses.
Attempt summarize_attempt(const Report& report);

// Oldest first.
WallTime wall_time_of(std::span<const Attempt> attempts);

}  // namespace fastmon
