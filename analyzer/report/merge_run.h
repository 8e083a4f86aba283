// From the ranks of a run to its report.
#pragma once

#include "analyzer/report/report.h"

namespace fastmon {

Report merge_run(PackedRun run, const ReportOptions& options = {});

// For ranks that were inferred in memory.
struct LoadedRun {
  std::vector<RankResult> ranks;
  std::vector<Notice> notices;
};

Report merge_run(LoadedRun run, const ReportOptions& options = {});

}  // namespace fastmon
