// Works out over how many ranks each weight is spread, and which groups do the spreading.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/infer/tensors/weights/dataflow.h"
#include "analyzer/infer/tensors/weights/weight_list.h"

namespace fastmon {

struct WeightSplit {
  std::vector<int32_t> parts;      // By UseId: tensor and expert parallelism. Shards are Weight::shards.
  int64_t experts_by_routing = 0;  // Elements of the weights that no gradient confirms to be experts.
};

// Also fills in the model's groups, links and shared weights.
WeightSplit split_weights(const WeightList& list, const Dataflow& dataflow, const Exchanges& exchanges,
                          RankModel& model);

}  // namespace fastmon
