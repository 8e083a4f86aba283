// Ranks that have no trace: they never used their GPU, or their files are not here.
#pragma once

#include <optional>
#include <vector>

#include "analyzer/report/postmortem/hang.h"

namespace fastmon::postmortem {

std::vector<int> find_untraced(const Report& report);

// Where the ranks saw a process without a trace fail, and were then ended.
std::optional<Diagnosis> blame_untraced(const Evidence& evidence);

// For a cause that may be the effect of what such a rank did.
void mention_untraced(Diagnosis& diagnosis, const Evidence& evidence);

}  // namespace fastmon::postmortem
