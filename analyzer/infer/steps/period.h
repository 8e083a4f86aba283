// Finds the repetition that is a step, among those of layers, micro-batches and evaluations.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "analyzer/infer/steps/marks.h"

namespace fastmon {

struct Period {
  size_t length = 0;  // In marks.
  int64_t matmuls = 0;
  uint32_t first_token = 0;
  uint64_t closing_pair = 0;      // Two successive marks that come once in a step.
  std::vector<uint32_t> closing;  // The tokens from the first of them to the step's end.
  bool updates = false;           // It holds an optimizer's kernel.
  bool trains = false;            // It holds that, or weight gradients.
};

uint64_t pair_at(Marks marks, size_t at);

// `from_start`: the marks begin with the job, and not anywhere in a step.
std::optional<Period> find_period(Marks marks, bool from_start);

}  // namespace fastmon
