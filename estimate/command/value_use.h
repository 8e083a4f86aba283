// What a script did with values that no kernel computed. estimate/fastmon_estimate/reads.py has the terms.
#pragma once

#include <set>
#include <string>

namespace fastmon {

using Places = std::set<std::string>;  // Each as FILE:LINE, or empty within autograd.

struct ValueUse {
  Places worst_cases;             // Where shapes were taken at their worst.
  Places flags, counts, numbers;  // Where it read made-up values.
  Places spreads;                 // Where the outcome of a choice by score set a shape or was read.
  bool overrode_masks = false;    // Some selected all, although their true contents were known.
  std::string doubt;              // Why its memory cannot be known.

  void add(const ValueUse& other);
};

std::string format_places(const Places& places);

}  // namespace fastmon
