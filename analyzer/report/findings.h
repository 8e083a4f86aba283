// The verdict: what costs this job the most, and what to do about it.
#pragma once

#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// At most three, costliest first. Needs the rest of the report.
std::vector<Finding> findings_of(const Report& report);

// The job died or hangs so early that its times say nothing of its speed.
bool stopped_in_warmup(const Report& report);

}  // namespace fastmon
