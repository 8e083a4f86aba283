#pragma once

#include <ctime>
#include <functional>

namespace fastmon::shim {

// Starts a detached thread that takes none of the job's signals, and does not share its floating-point traps,
// locale or stack limit. `work` must not throw. Throws if there is no thread to be had. Returns the clock of
// its processor time.
clockid_t start_thread(const char* name, std::function<void()> work);

}  // namespace fastmon::shim
