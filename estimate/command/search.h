// The largest value that fits, in few runs. Memory is taken to grow with the value.
#pragma once

#include <functional>

#include "estimate/command/estimate.h"

namespace fastmon {

struct SearchRange {
  int64_t low = 0, high = 0;
};

// From "1..64". Throws std::invalid_argument.
SearchRange parse_range(const std::string& text);

// The command, with the value in place of each {}.
std::vector<std::string> with_value(std::vector<std::string> command, int64_t value);

// The estimate of the largest value that fits, or else of the lowest, with its `search` set.
Estimate search_largest(SearchRange range, const std::function<Estimate(int64_t)>& estimate_for);

}  // namespace fastmon
