#include <algorithm>
#include <map>
#include <tuple>

#include "analyzer/merge/collectives.h"
#include "analyzer/merge/performance.h"

namespace fastmon {
namespace {

// nccl-tests' factors, which make the figure comparable with a link's speed whatever the number of ranks.
double bus_factor(CollectiveKind kind, int group_size) {
  const double others = group_size > 0 ? (group_size - 1.0) / group_size : 0;
  switch (kind) {
    case CollectiveKind::kAllReduce:
      return 2 * others;
    case CollectiveKind::kBroadcast:
    case CollectiveKind::kReduce:
    case CollectiveKind::kSend:
    case CollectiveKind::kReceive:
      return 1;
    case CollectiveKind::kUnknown:
      return 0;
    default:
      return others;
  }
}

struct Traffic {
  double bus_bytes = 0, time_s = 0;
};

// Weighted so that each is a mean per step and rank.
struct Totals {
  double calls = 0, sized_calls = 0, bytes = 0, time_s = 0;
  double matched_s = 0, wait_s = 0;
  Traffic complete, incomplete;  // By whether every member's kernel was found.

  void add(const Meeting& meeting, const Arrival& arrival, int64_t shortest_ns, double weight) {
    const CollectiveRun& run = *arrival.run;
    const double own_s = seconds(arrival.duration_ns()) * weight;
    const double transfer_s = seconds(shortest_ns) * weight;
    calls += weight;
    time_s += own_s;
    if (meeting.arrivals.size() > 1) {
      matched_s += own_s;
      wait_s += own_s - transfer_s;
    }
    if (run.bytes < 0) return;
    sized_calls += weight;
    bytes += static_cast<double>(run.bytes) * weight;
    if (shortest_ns <= 0) return;
    Traffic& traffic =
        std::ssize(meeting.arrivals) == (meeting.pair ? 2 : meeting.group_size) ? complete : incomplete;
    traffic.bus_bytes += static_cast<double>(run.bytes) * bus_factor(run.kind, meeting.group_size) * weight;
    traffic.time_s += transfer_s;
  }

  Figure<double> bus_bandwidth() const {
    if (complete.bus_bytes > 0) return {complete.bus_bytes / complete.time_s};
    if (incomplete.bus_bytes > 0) {
      return {incomplete.bus_bytes / incomplete.time_s, Certainty::kLowerBound,
              "the time may include waiting for peers"};
    }
    return {.reason = time_s > 0 ? "the trace lacks the size or the number of ranks" : "it has no GPU time"};
  }
};

using RowKey = std::tuple<CollectiveKind, DataType, int, int64_t>;

std::vector<CollectiveRow> rows_of(const std::map<RowKey, Totals>& table) {
  std::vector<CollectiveRow> rows;
  for (const auto& [key, totals] : table) {
    CollectiveRow row{std::get<0>(key), std::get<1>(key), std::get<2>(key)};
    row.calls = totals.calls;
    if (totals.sized_calls > 0) row.bytes = totals.bytes / totals.sized_calls;
    if (totals.time_s > 0) row.time_s = totals.time_s;
    // A few calls at a trace's edge have no match; they are taken to be like the rest.
    if (totals.matched_s > totals.time_s / 2) {
      const double wait_s = totals.wait_s * totals.time_s / totals.matched_s;
      row.wait_s = wait_s;
      row.transfer_s = totals.time_s - wait_s;
    }
    row.bus_bytes_per_s = totals.bus_bandwidth();
    rows.push_back(std::move(row));
  }
  std::ranges::stable_sort(rows, std::greater{}, &CollectiveRow::time_s);
  return rows;
}

bool is_averaged(const RankReport& rank, int32_t step) {
  return rank.averaged.empty() ||
         (step >= 0 && std::ranges::binary_search(rank.averaged, static_cast<size_t>(step)));
}

}  // namespace

void tabulate_collectives(const std::vector<Meeting>& meetings, Report& report) {
  const auto counts = [&](const RankReport& rank) {
    return rank.performance.basis == report.performance.basis;
  };
  const auto ranks = static_cast<double>(std::ranges::count_if(report.ranks, counts));
  std::map<RowKey, Totals> sizes, families;
  for (const Meeting& meeting : meetings) {
    const int64_t shortest_ns =
        std::ranges::min_element(meeting.arrivals, {}, &Arrival::duration_ns)->duration_ns();
    for (const Arrival& arrival : meeting.arrivals) {
      RankReport& rank = report.ranks[arrival.rank];
      if (!counts(rank) || !is_averaged(rank, arrival.step)) continue;
      const double per_step = 1 / static_cast<double>(std::max<size_t>(rank.averaged.size(), 1));
      if (meeting.arrivals.size() > 1) {
        rank.peer_wait_s =
            rank.peer_wait_s.value_or(0) + seconds(arrival.duration_ns() - shortest_ns) * per_step;
      }
      const CollectiveRun& run = *arrival.run;
      sizes[{run.kind, run.type, meeting.group_size, run.bytes}].add(meeting, arrival, shortest_ns,
                                                                     per_step / ranks);
      families[{run.kind, run.type, meeting.group_size, 0}].add(meeting, arrival, shortest_ns,
                                                                per_step / ranks);
    }
  }
  report.collectives = rows_of(sizes);
  report.collective_families = rows_of(families);
}

}  // namespace fastmon
