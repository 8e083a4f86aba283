#pragma once

namespace fastmon {

// Sets the variables by which libraries go on without their servers, where they would wait and then fail.
void switch_trackers_off();
void use_cached_downloads();

}  // namespace fastmon
