// The members of a collective finish together, so the ends of its kernels mark one moment on all their
// clocks.
#include "analyzer/report/host_clocks.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "fastmon/thresholds.h"

namespace fastmon {
namespace {

using Ranks = std::vector<const RankReport*>;
using Ends = std::map<std::pair<Channel, int64_t>, int64_t>;  // Unix times, by channel and sequence.

Ends ends_on(const Ranks& ranks) {
  constexpr int kMostOfLane = 64;
  Ends ends;
  for (const RankReport* rank : ranks) {
    for (const Lane& lane : rank->result.lanes) {
      if (!lane.channel.meets || !lane.channel.hash) continue;
      int taken = 0;
      for (const LaneRun& run : lane.runs) {
        if (run.sequence < 0 || run.duration_ns <= 0) continue;
        ends.try_emplace({lane.channel, run.sequence}, rank->result.process.base_ns + run.end_ns);
        if (++taken == kMostOfLane) break;
      }
    }
  }
  return ends;
}

int64_t median_of(std::vector<int64_t> numbers) {
  const auto middle = numbers.begin() + std::ssize(numbers) / 2;
  std::ranges::nth_element(numbers, middle);
  return *middle;
}

std::optional<int64_t> shift_between(const Ends& own, const Ends& known) {
  std::vector<int64_t> gaps;
  for (const auto& [collective, end_ns] : own) {
    if (const auto other = known.find(collective); other != known.end())
      gaps.push_back(other->second - end_ns);
  }
  if (gaps.empty()) return std::nullopt;
  const int64_t shift = median_of(gaps);
  for (int64_t& gap : gaps) gap = std::abs(gap - shift);
  return std::abs(shift) > std::max(threshold::kCollectiveEndSpreadNs, median_of(gaps)) ? shift : 0;
}

}  // namespace

std::map<std::string, int64_t> host_clock_shifts(const Report& report) {
  std::map<std::string, Ranks> waiting;
  for (const RankReport& rank : report.ranks) waiting[rank.result.process.host].push_back(&rank);
  const std::string& first = report.ranks.front().result.process.host;
  std::map<std::string, int64_t> shifts = {{first, 0}};
  // A profiler numbers collectives from wherever it was started.
  if (report.source != Source::kShim || waiting.size() == 1) return shifts;

  Ends known = ends_on(waiting.extract(first).mapped());
  const auto place = [&](const auto& host) {
    const Ends own = ends_on(host.second);
    const std::optional<int64_t> shift = shift_between(own, known);
    if (!shift) return false;
    shifts[host.first] = *shift;
    for (const auto& [collective, end_ns] : own) known.try_emplace(collective, end_ns + *shift);
    return true;
  };
  // A pipeline's later stages are tied to the first only through those between.
  while (std::erase_if(waiting, place) > 0) {
  }
  return shifts;
}

}  // namespace fastmon
