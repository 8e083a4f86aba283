// A split model's size, which an estimate reckons from the shards of one rank.
#pragma once

#include "analyzer/infer/job/job_model.h"

namespace fastmon {

// Takes off the padding of the rank's shards. `trained` is what the script's optimizers hold, or 0. True if
// the count then agrees with theirs.
bool drop_padding(RankModel& rank, int64_t trained);

// For a job in which every stage's count agrees, so that the ranks that did not run leave no doubt.
void confirm_size(JobModel& job);

// Where the trace has shown fewer weights than a rank's optimizers hold, as when some never ran.
void add_unseen_weights(JobModel& job, int64_t trained);

}  // namespace fastmon
