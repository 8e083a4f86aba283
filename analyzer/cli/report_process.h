// The report of `fastmon run` is made in a process of its own, so that no crash, closed pipe or stalled
// folder can change the job's exit code or hold it back.
#pragma once

#include <functional>

namespace fastmon {

// Returns when `report` has, when it stops making progress, or on a signal such as Ctrl-C's. The
// caller has blocked every signal.
void report_apart(const std::function<void()>& report);

}  // namespace fastmon
