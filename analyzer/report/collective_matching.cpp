#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <map>

#include "analyzer/report/collectives.h"
#include "fastmon/thresholds.h"

namespace fastmon {
namespace {

bool timed(const LaneRun& run) { return run.duration_ns > 0; }

// An all-to-all may move another amount on each rank.
bool alike(const LaneRun& a, const LaneRun& b, CollectiveKind kind) {
  return a.bytes == b.bytes || a.bytes < 0 || b.bytes < 0 || kind == CollectiveKind::kAllToAll;
}

// A lane is one rank's collectives on one communicator, in order. This finds the offset at which a lane lines
// up with a reference lane.
struct ShiftSearch {
  std::span<const LaneRun> reference, lane;
  CollectiveKind kind;

  // Where the lanes fit, the gap between their end times is the clocks' offset, and so barely changes.
  // Nothing if they cannot fit, or fit no better than `limit_ns`.
  std::optional<int64_t> misfit_ns(int64_t shift, int64_t limit_ns) const {
    constexpr int64_t kSamples = 128;
    const int64_t end = std::min(std::ssize(lane), std::ssize(reference) - shift);
    std::array<int64_t, kSamples + 1> changes{};
    int64_t pairs = 0, unlike = 0, gaps = 0, over_limit = 0, last_gap_ns = 0;
    for (int64_t i = std::max<int64_t>(0, -shift); i < end; i += std::ssize(lane) / kSamples + 1) {
      const LaneRun &a = reference[static_cast<size_t>(i + shift)], &b = lane[static_cast<size_t>(i)];
      ++pairs;
      unlike += alike(a, b, kind) ? 0 : 1;
      if (timed(a) && timed(b)) {
        // From one gap to the next, so that clocks may drift.
        const int64_t gap_ns = a.end_ns - b.end_ns,
                      change_ns = gaps == 0 ? 0 : std::abs(gap_ns - last_gap_ns);
        changes[static_cast<size_t>(gaps++)] = change_ns;
        over_limit += change_ns >= limit_ns ? 1 : 0;
        last_gap_ns = gap_ns;
      }
      if (std::max(unlike, over_limit) > kSamples / threshold::kPairsPerMismatch + 1) return std::nullopt;
    }
    if (gaps == 0 || unlike * threshold::kPairsPerMismatch > pairs) return std::nullopt;
    auto* const high =
        changes.begin() + gaps * (threshold::kPairsPerMismatch - 1) / threshold::kPairsPerMismatch;
    std::nth_element(changes.begin(), high, changes.begin() + gaps);
    return *high < limit_ns ? std::optional(*high) : std::nullopt;
  }

  // A profiler starts at a different collective on each rank. At least half of the shorter lane must overlap.
  std::optional<int64_t> best() const {
    constexpr int64_t kFarthest = 512;
    const int64_t spare = std::min(std::ssize(lane), std::ssize(reference)) / 2;
    const int64_t lowest = -(std::max<int64_t>(0, std::ssize(lane) - std::ssize(reference)) + spare);
    const int64_t highest = std::max<int64_t>(0, std::ssize(reference) - std::ssize(lane)) + spare;
    std::optional<int64_t> best;
    int64_t least_ns = std::numeric_limits<int64_t>::max();
    for (int64_t distance = 0; distance <= kFarthest; ++distance) {
      for (const int64_t shift : {distance, -distance}) {
        if (shift < lowest || shift > highest) continue;
        // A shorter overlap fits more easily, so a farther shift must be clearly better.
        const std::optional<int64_t> misfit = misfit_ns(shift, least_ns / 2);
        if (!misfit) continue;
        least_ns = *misfit;
        best = shift;
      }
    }
    return best;
  }
};

// The shim counts from the start of the job, so unless it lost records, equal numbers are one collective.
bool counted_from_the_start(const RankFacts& rank) {
  constexpr auto kLosses = std::to_array<std::string_view>({"dropped_records", "damaged_lines", "damaged"});
  return rank.process.source == Source::kShim &&
         std::ranges::none_of(rank.notices, [&](const Notice& notice) {
           return std::ranges::count(kLosses, notice.code) > 0;
         });
}

// A place in one rank's lane.
struct Walker {
  uint32_t rank;
  const Lane* lane;
  PackedList<LaneRun>::Iterator at = lane->runs.begin();
  bool by_sequence = false;
  std::optional<int64_t> shift;  // Otherwise, of its start into the reference's lane.

  bool done() const { return at == std::default_sentinel; }

  // Negative while it has yet to reach the reference's collective. Nothing where the two cannot be matched.
  std::optional<int64_t> lead_over(const Walker& reference) const {
    if (by_sequence) return at->sequence - reference.at->sequence;
    if (!shift) return std::nullopt;
    return static_cast<int64_t>(at.index()) + *shift - static_cast<int64_t>(reference.at.index());
  }

  Arrival take() {
    const Arrival arrival{*at, rank, lane->kind};
    ++at;
    return arrival;
  }
};

void align(std::vector<Walker>& walkers, const Walker& reference, const std::vector<RankReport>& ranks) {
  const bool counted = counted_from_the_start(ranks[reference.rank].result);
  std::vector<LaneRun> reference_runs;
  for (Walker& walker : walkers) {
    walker.by_sequence = counted && counted_from_the_start(ranks[walker.rank].result);
    if (walker.by_sequence || &walker == &reference) continue;
    if (reference_runs.empty()) reference_runs = reference.lane->runs.unpacked();
    walker.shift = ShiftSearch{reference_runs, walker.lane->runs.unpacked(), reference.lane->kind}.best();
  }
}

void match_lanes(const Channel& channel, std::vector<Walker>& walkers, const std::vector<RankReport>& ranks,
                 const std::function<void(const MatchedCollective&)>& visit) {
  const auto meet = [&](std::span<const Arrival> arrivals) {
    visit({arrivals, channel.size, channel.sender >= 0});
  };
  const auto leave_alone = [&](Walker& walker) { meet(std::array{walker.take()}); };
  Walker& reference =
      *std::ranges::max_element(walkers, {}, [](const Walker& walker) { return walker.lane->runs.size(); });
  if (channel.meets) align(walkers, reference, ranks);

  std::vector<Arrival> arrivals;
  for (; channel.meets && !reference.done(); ++reference.at) {
    arrivals.assign(1, {*reference.at, reference.rank, reference.lane->kind});
    for (Walker& walker : walkers) {
      if (&walker == &reference) continue;
      while (!walker.done() && walker.lead_over(reference).value_or(0) < 0) leave_alone(walker);
      if (walker.done() || walker.lead_over(reference) != 0) continue;
      if (timed(*reference.at) && timed(*walker.at) && alike(*reference.at, *walker.at, channel.kind)) {
        arrivals.push_back(walker.take());
      } else {
        leave_alone(walker);
      }
    }
    meet(arrivals);
  }
  for (Walker& walker : walkers) {
    while (!walker.done()) leave_alone(walker);
  }
}

}  // namespace

void match_collectives(const std::vector<RankReport>& ranks,
                       const std::function<void(const MatchedCollective&)>& visit) {
  using Members = std::vector<std::pair<uint32_t, const Lane*>>;
  std::map<Channel, Members> channels;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Lane& lane : ranks[rank].result.lanes) channels[lane.channel].emplace_back(rank, &lane);
  }
  std::vector<const Members*> widest_first;
  widest_first.reserve(channels.size());
  for (const auto& [channel, members] : channels) widest_first.push_back(&members);
  std::ranges::stable_sort(widest_first, std::greater{}, &Members::size);

  for (const Members* members : widest_first) {
    std::vector<Walker> walkers;
    walkers.reserve(members->size());
    for (const auto& [rank, lane] : *members) walkers.push_back({rank, lane});
    match_lanes(walkers.front().lane->channel, walkers, ranks, visit);
  }
}

}  // namespace fastmon
