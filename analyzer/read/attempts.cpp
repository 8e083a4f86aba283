// The launcher's count of restarts is not enough. Each torchrun counts only its own node's failures, none
// counts a change of membership, and a requeued job counts from 0 again. But ranks that share a communicator
// ran together, and a rank that starts after its predecessor has ended begins a new attempt.
#include "analyzer/read/attempts.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "analyzer/infer/tensors/weights/disjoint_sets.h"

namespace fastmon {
namespace {

int64_t start_of(const RankFacts& rank) { return rank.process.base_ns + rank.whole.start_ns; }

// Ranks that ran together.
struct Cohort {
  void add(PackedRank* rank) {
    members.push_back(rank);
    start_ns = std::min(start_ns, start_of(*rank));
    stated = std::max(stated, rank->process.attempt);
    stated_by_host.emplace(rank->process.host, rank->process.attempt);
    if (rank->process.rank) ends_ns[*rank->process.rank] = rank->process.base_ns + rank->whole.end_ns;
  }

  bool follows(const Cohort& other) const {
    return std::ranges::any_of(members, [&](const PackedRank* rank) {
      const auto before = other.ends_ns.find(rank->process.rank.value_or(-1));
      return before != other.ends_ns.end() && start_of(*rank) >= before->second;
    });
  }

  std::vector<PackedRank*> members;
  int64_t start_ns = std::numeric_limits<int64_t>::max();
  int stated = 0;
  std::set<std::pair<std::string_view, int>> stated_by_host;
  std::map<int, int64_t> ends_ns;  // By rank.
};

// As where a program seeds its own NCCL id.
bool hashes_recur(const std::vector<PackedRank>& ranks) {
  std::map<std::pair<uint64_t, int32_t>, int> attempts;
  return std::ranges::any_of(ranks, [&](const PackedRank& rank) {
    return std::ranges::any_of(rank.communicators, [&](const Communicator& group) {
      return attempts.try_emplace({group.hash, group.rank}, rank.process.attempt).first->second !=
             rank.process.attempt;
    });
  });
}

// In order of their start. Ranks that share no communicator go to `loners`.
std::vector<Cohort> cohorts_of(std::vector<PackedRank>& ranks, std::vector<PackedRank*>& loners) {
  const bool recur = hashes_recur(ranks);
  DisjointSets sets(ranks.size());
  std::map<std::pair<uint64_t, int>, size_t> first_member;
  const auto shared = [](const Communicator& group) { return group.size > 1; };
  for (size_t i = 0; i < ranks.size(); ++i) {
    for (const Communicator& group : ranks[i].communicators) {
      if (shared(group))
        sets.join(
            i, first_member.try_emplace({group.hash, recur ? ranks[i].process.attempt : 0}, i).first->second);
    }
  }
  std::map<size_t, Cohort> by_set;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (std::ranges::any_of(ranks[i].communicators, shared)) {
      by_set[sets.find(i)].add(&ranks[i]);
    } else {
      loners.push_back(&ranks[i]);
    }
  }
  std::vector<Cohort> cohorts;
  cohorts.reserve(by_set.size());
  for (auto& [set, cohort] : by_set) cohorts.push_back(std::move(cohort));
  std::ranges::stable_sort(cohorts, {}, &Cohort::start_ns);
  return cohorts;
}

// It goes by its own host's count, to the attempt that is nearest in time.
void place_loner(PackedRank* rank, std::vector<Cohort>& attempts) {
  const ProcessInfo& process = rank->process;
  const auto distance = [&](const Cohort& attempt) {
    const bool same_host = attempt.stated_by_host.contains({process.host, process.attempt});
    return std::pair(!same_host && attempt.stated != process.attempt,
                     std::abs(attempt.start_ns - start_of(*rank)));
  };
  const auto nearest = std::ranges::min_element(attempts, {}, distance);
  (nearest == attempts.end() || distance(*nearest).first ? attempts.emplace_back() : *nearest).add(rank);
}

}  // namespace

std::vector<std::vector<PackedRank>> split_attempts(std::vector<PackedRank> ranks) {
  std::vector<PackedRank*> loners;
  std::vector<Cohort> attempts;
  for (Cohort& cohort : cohorts_of(ranks, loners)) {
    const auto same = std::ranges::find(attempts.rbegin(), attempts.rend(), cohort.stated, &Cohort::stated);
    if (same == attempts.rend() || cohort.follows(*same)) {
      attempts.push_back(std::move(cohort));
    } else {
      for (PackedRank* rank : cohort.members) same->add(rank);
    }
  }
  for (PackedRank* rank : loners) place_loner(rank, attempts);
  std::ranges::stable_sort(attempts, {},
                           [](const Cohort& attempt) { return std::pair(attempt.start_ns, attempt.stated); });

  std::vector<std::vector<PackedRank>> split;
  int64_t number = -1;
  for (const Cohort& attempt : attempts) {
    number =
        std::min<int64_t>(std::max<int64_t>(attempt.stated, number + 1), std::numeric_limits<int>::max());
    split.emplace_back().reserve(attempt.members.size());
    for (PackedRank* rank : attempt.members) {
      rank->process.attempt = static_cast<int>(number);
      split.back().push_back(std::move(*rank));
    }
  }
  return split;
}

}  // namespace fastmon
