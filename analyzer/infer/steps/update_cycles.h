// Joins iterations into steps where several optimizers take turns, as a critic and its generator do.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "analyzer/infer/steps/iterations.h"

namespace fastmon::steps {

struct UpdateCycles {
  std::vector<size_t> ends;    // For each step, the iteration after its last.
  bool last_is_short = false;  // The iterations end before the last step has updated every set of weights.
  size_t settled = 0;          // Later iterations are not expected to change this many steps.
};

UpdateCycles find_update_cycles(std::span<const Iteration> iterations, Blocks blocks,
                                const RunExtent& extent);

}  // namespace fastmon::steps
