// When a rank has run long enough.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "analyzer/infer/rank_result.h"

namespace fastmon {

enum class EndCause : uint8_t {
  kFinished,     // By itself, so its figures are of the whole job.
  kSettled,      // Its steps repeat, and so does their peak.
  kVarying,      // Its steps differ, and none has set a new peak for a while.
  kNoUpdates,    // Settled, in a job that shows no sign of training.
  kScratchFull,  // It wrote too much, after enough steps for a verdict.
  kGrowing,      // Each step keeps or needs more memory.
  kCutShort,     // Before its peak could be known.
};

struct RunEnd {
  EndCause cause = EndCause::kFinished;
  std::string reason = {};   // Of kCutShort and kScratchFull.
  int64_t growth_bytes = 0;  // A step, of kGrowing.
};

struct RunSigns {
  bool made_optimizer = false;
  int64_t least_steps = 0;
};

// `rank` is read from a trace that is still being written. Nothing while the job should go on.
std::optional<RunEnd> judge_run(const RankResult& rank, const RunSigns& signs);

// Of a process that ended without finishing its trace, as by a signal or os._exit.
RunEnd judge_abrupt_end(const RankResult& rank);

// Whether its steps are updates of the weights, and not just passes.
bool updates_weights(const RankResult& rank);

}  // namespace fastmon
