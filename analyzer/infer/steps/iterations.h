// Finds a training loop's iterations: the passes up to each update. Steps are made of them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "analyzer/infer/steps/step_finder.h"

namespace fastmon::steps {

struct Iteration {
  size_t first_pass = 0;     // The block of its first backward pass, or first forward pass if none is seen.
  size_t end = 0;            // The block after its update.
  int32_t updates = 0;       // 0: loss scaling skipped it, or none was seen.
  uint64_t weight_sets = 0;  // Equal for iterations that update the same weights.
  bool runs_untrained = false;
};

struct Iterations {
  std::vector<Iteration> list;
  size_t unfinished_pass = 0;  // The first pass after the last iteration, else the number of blocks.
  StepMethod method = StepMethod::kNone;
  std::string doubt;
  bool convincing = true;  // Otherwise they may be micro-batches, with the first update still to come.
};

// Nothing if the blocks show no training.
Iterations find_iterations(Blocks blocks, const RunExtent& extent);

}  // namespace fastmon::steps
