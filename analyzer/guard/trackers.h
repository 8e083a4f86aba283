#pragma once

#include <string>

namespace fastmon {

// Sets the variables that keep experiment trackers from recording a run. Those without an off switch write
// into `scratch`.
void switch_trackers_off(const std::string& scratch);

}  // namespace fastmon
