// The codes of the notices by which the shim says that CUPTI's times have stopped coming.
#pragma once

#include <string_view>

namespace fastmon {

// From here on there are no launches, waits or driver allocations either: only the wrappers' events.
inline constexpr const char* kCuptiStopped = "cupti_stopped";
inline constexpr const char* kZeroTimes = "zero_times";
inline constexpr const char* kNoGpuTimes = "no_gpu_times";

inline bool is_loss_of_times(std::string_view code) {
  return code == kCuptiStopped || code == kZeroTimes || code == kNoGpuTimes;
}

}  // namespace fastmon
