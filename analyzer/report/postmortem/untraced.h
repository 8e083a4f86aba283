// Ranks that have no trace: they never used their GPU, or their files are not here.
#pragma once

#include <optional>
#include <vector>

#include "analyzer/report/postmortem/hang.h"

namespace fastmon::postmortem {

std::vector<int> find_untraced(const Report& report);

// Blames a process without a trace, if the ranks saw it fail and were then ended.
std::optional<Diagnosis> blame_untraced(const Evidence& evidence);

// Adds a caveat to a diagnosis whose real cause may be a rank without a trace.
void mention_untraced(Diagnosis& diagnosis, const Evidence& evidence);

}  // namespace fastmon::postmortem
