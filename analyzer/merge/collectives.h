// Collectives matched across ranks, and what they cost.
#pragma once

#include <cstdint>
#include <vector>

#include "analyzer/merge/report.h"

namespace fastmon {

// One rank's part in a collective.
struct Arrival {
  uint32_t rank = 0;  // Index into Report::ranks.
  int32_t step = -1;  // Index into that rank's steps; -1: outside them.
  const CollectiveRun* run = nullptr;

  int64_t duration_ns() const { return run->end_ns - run->start_ns; }
};

// One collective, on all the ranks where it was found. They finish together, so the shortest kernel is that
// of the last to arrive, and whatever the others take beyond it is waiting. No two clocks are compared.
struct Meeting {
  std::vector<Arrival> arrivals;
  int group_size = 0;  // 0: not known.
  bool pair = false;   // A send and its receive, whatever the size of the group.
};

// Every collective of every rank is in exactly one meeting, if need be alone.
std::vector<Meeting> match_collectives(const std::vector<RankReport>& ranks);

// Fills in the report's tables of collectives, and each rank's wait.
void tabulate_collectives(const std::vector<Meeting>& meetings, Report& report);

}  // namespace fastmon
