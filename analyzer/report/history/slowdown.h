// Whether a job's steps became slower than they were, and why.
#pragma once

#include <optional>

#include "analyzer/report/report.h"

namespace fastmon {

// Of several, that which lost most time.
std::optional<Diagnosis> find_slowdown(const Report& report);

}  // namespace fastmon
