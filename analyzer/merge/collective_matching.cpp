#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <tuple>

#include "analyzer/merge/collectives.h"

namespace fastmon {
namespace {

// One rank's collectives on one channel, in order.
using Lane = std::vector<Arrival>;

// What two ranks' collectives must share to be the same ones. Those of unknown communicators share only their
// kind, and are matched by their end times.
struct Channel {
  std::optional<uint64_t> hash;
  int size = 0;
  CollectiveKind kind = CollectiveKind::kUnknown;
  int sender = -1, receiver = -1;

  auto key() const { return std::tie(hash, size, kind, sender, receiver); }
  bool operator<(const Channel& other) const { return key() < other.key(); }
};

// Nothing for a collective whose ranks need not finish together, such as a broadcast.
std::optional<Channel> channel_of(const CollectiveRun& run, const Communicator* group) {
  Channel channel{.kind = run.kind};
  if (group != nullptr) channel = {group->hash, group->size, run.kind};
  switch (run.kind) {
    case CollectiveKind::kAllReduce:
    case CollectiveKind::kAllGather:
    case CollectiveKind::kReduceScatter:
    case CollectiveKind::kAllToAll:
      if (channel.size != 1) return channel;
      break;
    case CollectiveKind::kSend:
    case CollectiveKind::kReceive:
      if (group == nullptr || run.peer < 0 || run.peer == group->rank) break;
      channel = {group->hash, group->size, CollectiveKind::kSend, group->rank, run.peer};
      if (run.kind == CollectiveKind::kReceive) std::swap(channel.sender, channel.receiver);
      return channel;
    default:
      break;
  }
  return std::nullopt;
}

// An all-to-all may move another amount on each rank.
bool alike(const CollectiveRun& a, const CollectiveRun& b) {
  return a.bytes == b.bytes || a.bytes < 0 || b.bytes < 0 || a.kind == CollectiveKind::kAllToAll;
}

bool timed(const Arrival& arrival) { return arrival.duration_ns() > 0; }

template <typename Visit>
void for_each_pair(const Lane& reference, const Lane& lane, int64_t shift, size_t stride, Visit visit) {
  const int64_t end = std::min(std::ssize(lane), std::ssize(reference) - shift);
  for (int64_t i = std::max<int64_t>(0, -shift); i < end; i += static_cast<int64_t>(stride)) {
    visit(reference[static_cast<size_t>(i + shift)], lane[static_cast<size_t>(i)]);
  }
}

int64_t quantile(std::vector<int64_t>& values, size_t numerator, size_t denominator) {
  const auto position = values.begin() + static_cast<ptrdiff_t>(values.size() * numerator / denominator);
  std::ranges::nth_element(values, position);
  return *position;
}

// How badly two lanes fit when `lane` starts `shift` places into `reference`; nothing if they cannot.
// Where they fit, the gap between their end times is the clocks' offset, and so barely changes.
std::optional<int64_t> misfit_ns(const Lane& reference, const Lane& lane, int64_t shift) {
  constexpr size_t kSamples = 128;
  size_t pairs = 0, unlike = 0;
  std::vector<int64_t> gaps;
  for_each_pair(reference, lane, shift, lane.size() / kSamples + 1, [&](const Arrival& a, const Arrival& b) {
    ++pairs;
    unlike += alike(*a.run, *b.run) ? 0 : 1;
    if (timed(a) && timed(b)) gaps.push_back(a.run->end_ns - b.run->end_ns);
  });
  if (gaps.empty() || unlike * 10 > pairs) return std::nullopt;
  // From one gap to the next, so that clocks may drift.
  for (size_t i = 0; i + 1 < gaps.size(); ++i) gaps[i] = std::abs(gaps[i + 1] - gaps[i]);
  gaps.back() = 0;
  return quantile(gaps, 9, 10);
}

// Profilers start at another collective on each rank. Half of the shorter lane must overlap.
std::optional<int64_t> best_shift(const Lane& reference, const Lane& lane) {
  constexpr int64_t kFarthest = 512;
  const int64_t spare = std::min(std::ssize(lane), std::ssize(reference)) / 2;
  const int64_t lowest = -(std::max<int64_t>(0, std::ssize(lane) - std::ssize(reference)) + spare);
  const int64_t highest = std::max<int64_t>(0, std::ssize(reference) - std::ssize(lane)) + spare;
  std::optional<int64_t> best;
  int64_t least_ns = std::numeric_limits<int64_t>::max();
  for (int64_t distance = 0; distance <= kFarthest; ++distance) {
    for (const int64_t shift : {distance, -distance}) {
      if (shift < lowest || shift > highest) continue;
      const std::optional<int64_t> misfit = misfit_ns(reference, lane, shift);
      // A shorter overlap fits more easily, so a farther shift must be clearly better.
      if (!misfit || *misfit >= least_ns / 2) continue;
      least_ns = *misfit;
      best = shift;
    }
  }
  return best;
}

// The shim counts from the start of the job, so unless it lost records, nothing needs shifting.
bool counted_from_the_start(const RankResult& result) {
  return result.process.source == Source::kShim && result.notices.empty();
}

void match_lanes(const Channel& channel, const std::vector<Lane>& lanes, const std::vector<RankReport>& ranks,
                 std::vector<Meeting>& meetings) {
  const Lane& reference = *std::ranges::max_element(lanes, {}, &Lane::size);
  const size_t first = meetings.size();
  const auto start_meeting = [&](const Arrival& arrival) {
    meetings.push_back({{arrival}, channel.size, channel.sender >= 0});
  };
  std::ranges::for_each(reference, start_meeting);
  for (const Lane& lane : lanes) {
    if (&lane == &reference) continue;
    const bool in_line = counted_from_the_start(ranks[lane.front().rank].result) &&
                         counted_from_the_start(ranks[reference.front().rank].result);
    const std::optional<int64_t> shift = in_line ? 0 : best_shift(reference, lane);
    for (size_t i = 0; i < lane.size(); ++i) {
      const auto place = static_cast<size_t>(static_cast<int64_t>(i) + shift.value_or(0));
      if (shift && place < reference.size() && timed(reference[place]) && timed(lane[i]) &&
          alike(*reference[place].run, *lane[i].run)) {
        meetings[first + place].arrivals.push_back(lane[i]);
      } else {
        start_meeting(lane[i]);
      }
    }
  }
}

// Those that cannot be matched go straight to `meetings`.
std::map<Channel, Lane> lanes_of(const RankResult& result, uint32_t rank, std::vector<Meeting>& meetings) {
  std::map<uint32_t, const Communicator*> groups;
  for (const Communicator& group : result.communicators) groups[group.id] = &group;
  std::map<Channel, Lane> lanes;
  for (int32_t step = -1; step < std::ssize(result.steps); ++step) {
    for (const CollectiveRun& run :
         (step < 0 ? result.whole : result.steps[static_cast<size_t>(step)]).collectives) {
      const Communicator* group = groups[run.communicator];
      if (const std::optional<Channel> channel = channel_of(run, group)) {
        lanes[*channel].push_back({rank, step, &run});
      } else {
        meetings.push_back({{{rank, step, &run}}, group != nullptr ? group->size : 0});
      }
    }
  }
  for (auto& [channel, lane] : lanes) {
    std::ranges::stable_sort(lane, {},
                             [](const Arrival& a) { return std::pair(a.run->sequence, a.run->start_ns); });
  }
  return lanes;
}

}  // namespace

std::vector<Meeting> match_collectives(const std::vector<RankReport>& ranks) {
  std::vector<Meeting> meetings;
  std::map<Channel, std::vector<Lane>> channels;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    for (auto& [channel, lane] : lanes_of(ranks[rank].result, rank, meetings))
      channels[channel].push_back(std::move(lane));
  }
  for (const auto& [channel, lanes] : channels) match_lanes(channel, lanes, ranks, meetings);
  return meetings;
}

}  // namespace fastmon
