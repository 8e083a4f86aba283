// The verdict: what costs this job the most, and what to do about it.
#pragma once

#include <vector>

#include "analyzer/merge/report.h"

namespace fastmon {

// At most three, costliest first. Needs the rest of the report.
std::vector<Finding> findings_of(const Report& report);

}  // namespace fastmon
