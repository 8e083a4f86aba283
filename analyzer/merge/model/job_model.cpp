#include "analyzer/merge/model/job_model.h"

namespace fastmon {

JobModel merge_model(std::span<const RankShare> ranks, int world_size) {
  JobModel job;
  if (world_size == 1 && ranks.size() == 1)
    job.size = {ranks[0].model->local, ranks[0].model->local_trainable};
  return job;
}

}  // namespace fastmon
