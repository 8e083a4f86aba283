// The logical model, put together from the ranks' shares.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "analyzer/infer/figure.h"
#include "analyzer/infer/tensors/tensor_result.h"
#include "fastmon/events.h"

namespace fastmon {

struct RankShare {
  int rank = 0;
  const RankModel* model = nullptr;
};

struct ModelSize {
  Figure<int64_t> parameters, trainable;
};

struct Parallelism {
  std::optional<int> replicate, shard, tensor, pipeline;
  std::string name;  // Such as "DP 2 × TP 2"; empty on one rank or where it is not known.
};

struct JobModel {
  ModelSize size;
  std::optional<int64_t> bytes;
  std::string method;
  std::vector<ModelSize> models;
  Parallelism parallelism;
  Figure<int64_t> tokens_per_step;
  std::vector<Notice> notices;
};

// `ranks` is in order of rank, and may lack some of the world.
JobModel merge_model(std::span<const RankShare> ranks, int world_size);

}  // namespace fastmon
