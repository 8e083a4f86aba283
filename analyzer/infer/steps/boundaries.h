// Places the two ends of a step. What lies between one step's end and the next one's start is a pause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "analyzer/infer/steps/block.h"

namespace fastmon::steps {

// The blocks between one step's last update and the next step's first backward pass.
struct Interval {
  size_t begin = 0, end = 0;
  uint64_t weight_sets = 0;  // Of the iteration that follows.
  bool first = false;        // No step comes before it.
  bool last = false;         // No backward pass comes after it.
  bool new_model = false;    // The iteration that follows trains other weights from here on.
};

struct Boundary {
  size_t step_end = 0, next_start = 0;
};

// One for each interval.
std::vector<Boundary> find_boundaries(Blocks blocks, std::span<const Interval> intervals, bool from_start);

// Where the pass in that block begins, no earlier than `floor`. A pass that runs for the first time is given
// the lead that it has later.
size_t start_of_pass(Blocks blocks, size_t pass, size_t floor);

}  // namespace fastmon::steps
