// From the paths that a user names to the ranks of one run.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "analyzer/infer/rank_result.h"

namespace fastmon {

// Nothing could be read. The message names the cause and the remedy.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct LoadedRun {
  std::vector<RankResult> ranks;  // Never empty; in no particular order.
  std::vector<Notice> notices;    // About files, not ranks: those skipped, and other runs beside this one.
};

// Paths are files, folders or globs. With none, the newest run in FASTMON_DIR or fastmon-traces/.
LoadedRun load_run(const std::vector<std::string>& paths);

}  // namespace fastmon
