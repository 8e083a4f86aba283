// CUPTI's releases, and the faults that NVIDIA's release notes list as fixed. The notes do not say when each
// began, so every earlier release is taken to have it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace fastmon {

// Versions are those of cuptiGetVersion: a running number up to CUDA 12.9, then as 130101 for 13.1 Update 1.
struct CuptiFault {
  uint32_t fixed_in;
  std::string_view symptom, precaution;

  constexpr bool affects(uint32_t version) const { return version < fixed_in; }
};

inline constexpr CuptiFault kDisableDeadlocks{130001, "can deadlock when timing is turned off",
                                              "fastmon turns it off only for the job's own profiler"};
inline constexpr CuptiFault kFlushCrashes{130001, "can crash in a flush", "fastmon flushes seldom"};
inline constexpr CuptiFault kGraphsCrash{130001, "can crash in long runs with graphs",
                                         "fastmon keeps its buffer on the host, which avoids that"};
inline constexpr CuptiFault kGraphIdsGoStale{
    130101, "misnumbers graph launches once timing has been restarted",
    "jobs with graphs are not sampled, and are timed on the host after their own profiler has run"};
inline constexpr CuptiFault kTracingSlowsDown{130401, "can take ever more CPU time in a long run",
                                              "if steps slow down, try FASTMON_TIMING=sampled"};

inline constexpr std::array kCuptiFaults{kDisableDeadlocks, kFlushCrashes, kGraphsCrash, kGraphIdsGoStale,
                                         kTracingSlowsDown};

// Such as "12.4" or "13.0 Update 1".
inline std::string cupti_release_name(uint32_t version) {
  constexpr uint32_t kCuda12_4 = 22;
  constexpr std::array kCuda12{"12.4", "12.5", "12.6", "12.7", "12.8", "12.9", "12.9 Update 1"};
  if (version - kCuda12_4 < kCuda12.size()) return kCuda12[version - kCuda12_4];
  if (version < 130000) return "of API version " + std::to_string(version);
  const std::string release = std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
  return version % 100 == 0 ? release : release + " Update " + std::to_string(version % 100);
}

}  // namespace fastmon
