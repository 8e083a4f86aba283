// Which other ranks hold the stages of a pipeline.
#pragma once

#include <set>

#include "analyzer/infer/tensors/weights/rank_model.h"
#include "estimate/command/journal.h"

namespace fastmon {

// The ranks of the job to or from which this one passes activations.
std::set<int> neighbouring_stages(const RankModel& model, const std::vector<Transfer>& transfers,
                                  bool known_pipeline);

}  // namespace fastmon
