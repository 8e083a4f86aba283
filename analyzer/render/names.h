// Names that the JSON, CSV, Prometheus and Perfetto outputs share.
#pragma once

#include <array>
#include <string>

#include "analyzer/report/report.h"

namespace fastmon {

inline constexpr std::array kCertaintyNames = {"exact", "estimate", "lower_bound", "upper_bound", "declared"};

inline const char* name_of(Certainty certainty) { return kCertaintyNames[static_cast<size_t>(certainty)]; }

inline const char* timing_name(bool modelled) { return modelled ? "modelled" : "measured"; }

inline bool stops_job(const Diagnosis& diagnosis) { return diagnosis.kind < DiagnosisKind::kSlowedDown; }

// A profiler's traces name no run, so their folder stands in, or the file where there is one.
inline std::string run_name(const Report& report) {
  if (!report.run.empty()) return report.run;
  const std::string& path = report.ranks.front().result.process.path;
  const size_t slash = path.rfind('/');
  return path == report.ranks.back().result.process.path || slash == path.npos ? path : path.substr(0, slash);
}

}  // namespace fastmon
