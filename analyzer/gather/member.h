// The part of a task that does not lead: it lists and reduces files as it is asked.
#pragma once

#include <string>
#include <vector>

#include "analyzer/gather/link.h"

namespace fastmon {

// Returns when the leader has printed the report. Throws InputError if the leader ends before that.
void serve_leader(const TaskLink& leader, const std::vector<std::string>& paths, TaskLink::Duration pulse);

}  // namespace fastmon
