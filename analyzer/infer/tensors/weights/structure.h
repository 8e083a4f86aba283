// Finds the repeated blocks in a list of weights.
#pragma once

#include <span>
#include <vector>

#include "analyzer/infer/tensors/weights/rank_model.h"

namespace fastmon {

std::vector<WeightGroup> group_weights(std::span<const WeightShape> weights);

// The reverse of group_weights.
void append_weights(std::span<const WeightGroup> groups, std::vector<WeightShape>& weights);

}  // namespace fastmon
