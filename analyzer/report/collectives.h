// Collectives matched across ranks, and what they cost.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "analyzer/report/report.h"

namespace fastmon {

// One rank's part in a collective.
struct Arrival : LaneRun {
  uint32_t rank = 0;  // Index into Report::ranks.
  CollectiveKind kind = CollectiveKind::kUnknown;
};

// One collective, on all the ranks where it was found. They finish together, so the shortest kernel is that
// of the last to arrive, and whatever the others take beyond it is waiting. No two clocks are compared.
struct MatchedCollective {
  std::span<const Arrival> arrivals;
  int group_size = 0;  // 0: not known.
  bool pair = false;   // A send and its receive, whatever the size of the group.
};

// Visits every collective once, with all the ranks where it was found, which may be only one. Those of the
// widest communicators come first. A large job has too many to keep, so each is valid only during its visit.
void match_collectives(const std::vector<RankReport>& ranks,
                       const std::function<void(const MatchedCollective&)>& visit);

class CollectiveTable {
 public:
  explicit CollectiveTable(Report& report);

  // Also adds to each rank's wait.
  void add(const MatchedCollective& collective);

  // Fills in the report's tables of collectives.
  void finish();

 private:
  struct Traffic {
    double bus_bytes = 0, time_s = 0;
  };

  // Weighted so that each is a mean per step and rank.
  struct Sums {
    void add(const MatchedCollective& collective, const Arrival& arrival, int64_t shortest_ns, double weight);
    Figure<double> bus_bandwidth() const;

    double calls = 0, sized_calls = 0, bytes = 0, time_s = 0;
    double matched_s = 0, wait_s = 0;
    Traffic complete, incomplete;  // By whether every member's kernel was found.
  };

  // Which of a rank's collectives count, and with what weight.
  struct Share {
    std::vector<bool> averaged;  // By step. Empty: all count, and those outside steps too.
    double per_step = 0;         // 0: the rank is left out.
  };

  using Table = std::map<std::tuple<CollectiveKind, DataType, int, int64_t>, Sums>;

  static std::vector<CollectiveRow> rows_of(const Table& table);

  Report& report_;
  std::vector<Share> shares_;
  double counted_ranks_ = 0;
  Table sizes_, families_;
};

}  // namespace fastmon
