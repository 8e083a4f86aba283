// From the paths that a user names to the ranks of one run.
#pragma once

#include <string>
#include <vector>

#include "analyzer/infer/rank_result.h"
#include "analyzer/read/input_error.h"

namespace fastmon {

struct LoadedRun {
  std::vector<RankResult> ranks;  // Never empty; in no particular order.
  std::vector<Notice> notices;    // About files, not ranks: those skipped, and other runs beside this one.
};

// Paths are files, folders or globs. With none, the newest run in FASTMON_DIR or fastmon-traces/.
// `step_kernel` is as Inference takes it.
LoadedRun load_run(const std::vector<std::string>& paths, const std::string& step_kernel = {});

}  // namespace fastmon
