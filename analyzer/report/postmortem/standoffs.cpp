#include "analyzer/report/postmortem/standoffs.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "analyzer/infer/vitals/operation_text.h"

namespace fastmon::postmortem {
namespace {

struct Seat {
  Rank rank;
  const CollectiveQueue* queue;  // Null: it has enqueued nothing.

  int64_t enqueued() const { return queue != nullptr ? queue->enqueued : 0; }
  int64_t first_listed() const {
    return queue != nullptr ? queue->enqueued - std::ssize(queue->latest) + 1 : 1;
  }

  const EnqueuedCall* entry(int64_t number) const {
    if (number < first_listed() || number > enqueued()) return nullptr;
    return &queue->latest[static_cast<size_t>(number - first_listed())];
  }

  const CollectiveCall& call(const EnqueuedCall& entry) const { return queue->calls[entry.call]; }

  // A process that exits in good order waits for nothing.
  bool waits_in(int64_t number) const {
    const Heartbeat& beat = beat_of(rank);
    return enqueued() >= number && queue->finished < number &&
           !(beat.life == Life::kExited && beat.exit_code.value_or(0) == 0);
  }
};

// A communicator's collectives, or the transfers from one member to another.
struct Lane {
  uint64_t hash = 0;
  int32_t size = 0;
  std::vector<Seat> seats;
  int32_t strangers = 0;
};

using LaneKey = std::tuple<uint64_t, int32_t, int32_t>;
using Lanes = std::map<LaneKey, Lane>;

bool lists_all(Rank rank) { return vitals_of(rank).counts_exact && vitals_of(rank).all_queues; }

void seat_the_silent(Lanes& lanes, const Ranks& ranks, int world_size) {
  const bool all_known = std::ssize(ranks) == world_size && std::ranges::all_of(ranks, lists_all);
  for (auto& [key, lane] : lanes) {
    const auto [hash, from, to] = key;
    if (from >= 0) {
      const auto whole = lanes.find({hash, -1, -1});
      if (lane.seats.size() != 1 || whole == lanes.end()) continue;
      const int32_t peer = lane.seats[0].queue->peer;
      const auto other = std::ranges::find_if(whole->second.seats, [&](const Seat& seat) {
        return seat.queue != nullptr && seat.queue->rank == peer;
      });
      if (other != whole->second.seats.end() && lists_all(other->rank))
        lane.seats.push_back({other->rank, nullptr});
      if (other == whole->second.seats.end() && all_known) lane.strangers = 1;
    } else if (std::ssize(lane.seats) < lane.size && lane.size == world_size) {
      const std::vector<Seat> seated = lane.seats;
      for (const Rank rank : ranks) {
        if (lists_all(rank) && !std::ranges::binary_search(seated, rank, {}, &Seat::rank))
          lane.seats.push_back({rank, nullptr});
      }
    } else if (all_known) {
      lane.strangers = std::max(lane.size - static_cast<int32_t>(lane.seats.size()), 0);
    }
    std::ranges::sort(lane.seats, {}, &Seat::rank);
  }
}

Lanes find_lanes(const Ranks& ranks, int world_size) {
  Lanes lanes;
  for (const Rank rank : ranks) {
    if (!vitals_of(rank).counts_exact) continue;
    for (const CollectiveQueue& queue : vitals_of(rank).queues) {
      Lane& lane = lanes[queue.peer < 0   ? LaneKey(queue.hash, -1, -1)
                         : queue.receives ? LaneKey(queue.hash, queue.peer, queue.rank)
                                          : LaneKey(queue.hash, queue.rank, queue.peer)];
      lane.hash = queue.hash;
      lane.size = queue.size;
      lane.seats.push_back({rank, &queue});
    }
  }
  seat_the_silent(lanes, ranks, world_size);
  return lanes;
}

// The ranks' files are read at different moments, so a running job's counts differ too. A rank that has
// stopped enqueuing is stuck, and so is one that has gone on while the absent were known to stay away.
void time_wait(Rendezvous& rendezvous, const Lane& lane, int64_t absent_until_unix_ns) {
  rendezvous.hash = lane.hash;
  rendezvous.size = lane.size;
  for (const Seat& seat : lane.seats) {
    rendezvous.members.push_back(seat.rank);
    if (!seat.waits_in(rendezvous.number)) continue;
    const EnqueuedCall* entry = seat.entry(rendezvous.number);
    const EnqueuedCall* oldest = entry != nullptr ? entry : seat.entry(seat.first_listed());
    const RunPosition at =
        oldest != nullptr ? RunPosition{oldest->time_ns, oldest->step} : vitals_of(seat.rank).last;
    const int64_t waited_ns = beat_of(seat.rank).seen_ns - at.time_ns, patience = patience_ns(seat.rank);
    rendezvous.lasting |=
        without_collectives_ns(seat.rank) >= patience ||
        (waited_ns >= patience && absent_until_unix_ns - unix_ns_of(seat.rank, at.time_ns) >= patience);
    if (entry != nullptr && !rendezvous.call) rendezvous.call = seat.call(*entry);
    if (rendezvous.earliest != nullptr && waited_ns <= rendezvous.waited_ns) continue;
    rendezvous.earliest = seat.rank;
    rendezvous.at = at;
    rendezvous.waited_ns = waited_ns;
    if (entry != nullptr) rendezvous.call = seat.call(*entry);
  }
}

// A root or a sender can finish a few without the others, and a rank that dies at work loses count of its
// last.
int64_t first_awaited(const Lane& lane) {
  const int64_t level = lane.strangers > 0 ? 0 : std::ranges::min(lane.seats, {}, &Seat::enqueued).enqueued();
  std::optional<int64_t> finished;
  for (const Seat& seat : lane.seats) {
    if (seat.enqueued() > level && seat.waits_in(seat.enqueued()))
      finished = std::min(finished.value_or(INT64_MAX), seat.queue->finished);
  }
  return std::max(level, finished.value_or(0)) + 1;
}

std::optional<Standoff> standoff_in(const Lane& lane) {
  Standoff standoff;
  standoff.strangers = lane.strangers;
  standoff.number = first_awaited(lane);
  int64_t absent_until_unix_ns = 0;
  for (const Seat& seat : lane.seats) {
    if (seat.waits_in(standoff.number)) standoff.waiting.push_back(seat.rank);
    if (seat.enqueued() >= standoff.number) continue;
    standoff.absent.push_back(seat.rank);
    absent_until_unix_ns = std::max(absent_until_unix_ns, unix_ns_of(seat.rank, beat_of(seat.rank).seen_ns));
  }
  if (standoff.waiting.empty()) return {};
  time_wait(standoff, lane, absent_until_unix_ns);
  return standoff;
}

// NCCL's plugin counts some collectives in bytes, and the two ends of a transfer name each other.
auto signature_of(const CollectiveCall& call) {
  const bool transfer = call.kind == CollectiveKind::kSend || call.kind == CollectiveKind::kReceive;
  const int64_t count = std::min(call.count, int64_t{1} << 48);
  return std::tuple(transfer ? CollectiveKind::kSend : call.kind, transfer ? -1 : call.peer,
                    call.type == DataType::kUnknown ? count : bytes_of(call.type, count));
}

std::optional<int64_t> first_difference(const Lane& lane) {
  const Seat& furthest = *std::ranges::max_element(lane.seats, {}, &Seat::enqueued);
  const Seat& deepest = *std::ranges::min_element(lane.seats, {}, [](const Seat& seat) {
    return seat.enqueued() >= seat.first_listed() ? seat.first_listed() : INT64_MAX;
  });
  std::optional<int64_t> first;
  for (const Seat& seat : lane.seats) {
    for (int64_t number = seat.first_listed();
         number <= seat.enqueued() && number < first.value_or(INT64_MAX); ++number) {
      const Seat& other = deepest.entry(number) != nullptr ? deepest : furthest;
      const EnqueuedCall *mine = seat.entry(number), *theirs = other.entry(number);
      if (mine == nullptr || theirs == nullptr || !(seat.waits_in(number) || other.waits_in(number)))
        continue;
      if (signature_of(seat.call(*mine)) != signature_of(other.call(*theirs))) first = number;
    }
  }
  return first;
}

std::optional<Disagreement> disagreement_in(const Lane& lane) {
  const std::optional<int64_t> number = first_difference(lane);
  if (!number) return {};
  Disagreement disagreement;
  disagreement.number = *number;
  std::map<decltype(signature_of({})), size_t> places;
  for (const Seat& seat : lane.seats) {
    const EnqueuedCall* entry = seat.entry(*number);
    if (entry == nullptr) continue;
    const auto [place, fresh] = places.try_emplace(signature_of(seat.call(*entry)), places.size());
    if (fresh) disagreement.parties.push_back({seat.call(*entry)});
    disagreement.parties[place->second].ranks.push_back(seat.rank);
  }
  std::ranges::stable_sort(disagreement.parties, {}, [](const auto& party) { return party.ranks.size(); });
  time_wait(disagreement, lane, INT64_MAX / 2);
  return disagreement;
}

}  // namespace

Standoffs find_standoffs(const Ranks& ranks, int world_size) {
  Standoffs found;
  const Lanes lanes = find_lanes(ranks, world_size);
  const auto add_members = [&](Rendezvous& transfer) {
    const auto whole = lanes.find({transfer.hash, -1, -1});
    if (whole == lanes.end() || transfer.members.size() >= whole->second.seats.size()) return;
    // Only a few are ever named.
    constexpr size_t kMostNamed = 64;
    transfer.members.clear();
    if (whole->second.seats.size() > kMostNamed) return;
    for (const Seat& seat : whole->second.seats) transfer.members.push_back(seat.rank);
  };
  for (const auto& [key, lane] : lanes) {
    if (std::optional<Standoff> standoff = standoff_in(lane))
      add_members(found.all.emplace_back(std::move(*standoff)));
    std::optional<Disagreement> other = disagreement_in(lane);
    if (other && (!found.disagreement || other->waited_ns > found.disagreement->waited_ns))
      add_members(found.disagreement.emplace(std::move(*other)));
  }
  std::ranges::stable_sort(found.all, std::greater{}, &Standoff::waited_ns);
  return found;
}

std::string name_call(const Rendezvous& rendezvous) {
  if (!rendezvous.call) return fmt::format("collective number {}", rendezvous.number);
  return fmt::format("{} (number {})", label_of(*rendezvous.call), rendezvous.number);
}

std::string name_communicator(const Rendezvous& rendezvous, int world_size) {
  const bool all_known = std::ssize(rendezvous.members) == rendezvous.size;
  return fmt::format("communicator {} of {}", format_hash(rendezvous.hash),
                     rendezvous.size == world_size ? fmt::format("all {} ranks", world_size)
                     : all_known                   ? name_ranks(rendezvous.members)
                                                   : fmt::format("{} ranks", rendezvous.size));
}

}  // namespace fastmon::postmortem
