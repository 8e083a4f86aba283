// The words that outputs for programs share.
#pragma once

#include <array>
#include <string>

#include "analyzer/merge/report.h"

namespace fastmon {

inline constexpr std::array kCertaintyNames = {"exact", "estimate", "lower_bound", "upper_bound", "declared"};

inline const char* name_of(Certainty certainty) { return kCertaintyNames[static_cast<size_t>(certainty)]; }

inline const char* timing_name(bool modelled) { return modelled ? "modelled" : "measured"; }

// A profiler's trace names no run, so its file stands in.
inline std::string run_name(const Report& report) {
  return report.run.empty() ? report.ranks.front().result.process.path : report.run;
}

}  // namespace fastmon
