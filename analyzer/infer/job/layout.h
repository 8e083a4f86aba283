// How a job splits its model over the ranks.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "analyzer/infer/tensors/weights/rank_model.h"

namespace fastmon {

struct RankShare {
  int rank = 0;
  const RankModel* model = nullptr;
};

// replicate × shard × tensor × pipeline is the world. Context and expert parallelism divide the ranks
// of the first two further.
struct Parallelism {
  std::optional<int> replicate, shard, tensor, pipeline, context, expert;
  std::string name;  // Such as "DP 2 × TP 2"; empty on one rank or where it is not known.
};

struct Place {
  int data = 0, context = 0, expert = 0, tensor = 0, stage = 0;
  std::string name;  // Such as "dp 1 tp 0".
};

struct Layout {
  Parallelism parallelism;
  std::vector<Place> places;  // One for each share; empty where the layout is not known.
  std::string doubt;          // Why the model's size does not follow exactly from it.
};

Layout find_layout(std::span<const RankShare> ranks, int world_size);

}  // namespace fastmon
