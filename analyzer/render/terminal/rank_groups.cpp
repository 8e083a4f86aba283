#include "analyzer/render/terminal/rank_groups.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "analyzer/render/terminal/sections.h"

namespace fastmon {
namespace {

struct Similarity {
  double tolerance, parameter_tolerance;
  bool by_stage;
};

// Ever looser tolerances for grouping ranks. The first that makes the groups fit is used, so the ranks that
// differ most still get their own rows.
constexpr auto kSimilarities = std::to_array<Similarity>(
    {{0.05, 0.01, true}, {0.05, 0.01, false}, {0.1, 0.1, false}, {0.2, 0.2, false}});

template <typename Number>
bool close(const Figure<Number>& a, const Figure<Number>& b, double tolerance) {
  if (!a.value || !b.value) return a.value == b.value;
  return std::abs(static_cast<double>(*a.value - *b.value)) <= tolerance * static_cast<double>(*a.value);
}

bool alike(const RankReport& a, const RankReport& b, const Similarity& similarity) {
  const double tolerance = similarity.tolerance;
  const auto same_share = [&](double TimeSplit::*part) {
    return std::abs(share_of(a, part) - share_of(b, part)) <= tolerance;
  };
  const auto stage = [&](const RankReport& rank) {
    return similarity.by_stage && rank.place ? rank.place->stage : 0;
  };
  return stage(a) == stage(b) && close(peak_of(a), peak_of(b), tolerance) &&
         close(a.result.tensors.model.local, b.result.tensors.model.local, similarity.parameter_tolerance) &&
         close(a.performance.step_time_s, b.performance.step_time_s, tolerance) &&
         close<double>(a.performance.throughput.mfu, b.performance.throughput.mfu, tolerance) &&
         same_share(&TimeSplit::compute_s) && same_share(&TimeSplit::idle_s) &&
         a.result.device.name == b.result.device.name;
}

// The number of groups is limited, which keeps the time linear in the ranks.
std::vector<RankGroup> groups_of(const RankGroup& ranks, const Similarity& similarity) {
  constexpr size_t kMostGroups = 64;
  std::vector<RankGroup> groups;
  for (const RankReport* rank : ranks) {
    const auto group = std::ranges::find_if(
        groups, [&](const RankGroup& members) { return alike(*members[0], *rank, similarity); });
    if (group != groups.end()) {
      group->push_back(rank);
    } else if (groups.size() < kMostGroups) {
      groups.push_back({rank});
    }
  }
  return groups;
}

// Keeps the largest group, which represents the job, then those with marked ranks, then the smallest.
void keep_most_informative(std::vector<RankGroup>& groups, const std::set<int>& marked, size_t most) {
  std::swap(groups.front(), *std::ranges::max_element(groups, {}, &RankGroup::size));
  std::ranges::stable_sort(groups.begin() + 1, groups.end(), {}, [&](const RankGroup& group) {
    return std::pair(!marked.contains(group[0]->rank), group.size());
  });
  groups.resize(most);
}

}  // namespace

double share_of(const RankReport& rank, double TimeSplit::*part) {
  const std::optional<TimeSplit>& time = rank.performance.time;
  return time ? *time.*part / time->total_s() : 0;
}

std::vector<RankGroup> group_ranks(const std::vector<RankReport>& ranks, const std::set<int>& marked,
                                   size_t most) {
  std::vector<RankGroup> groups;
  if (ranks.size() <= most) {
    for (const RankReport& rank : ranks) groups.push_back({&rank});
    return groups;
  }
  RankGroup plain, apart;
  for (const RankReport& rank : ranks) (marked.contains(rank.rank) ? apart : plain).push_back(&rank);
  for (const Similarity& similarity : kSimilarities) {
    groups = groups_of(plain, similarity);
    std::ranges::move(groups_of(apart, similarity), std::back_inserter(groups));
    if (groups.size() <= most) break;
  }
  if (groups.size() > most) keep_most_informative(groups, marked, most);
  std::ranges::sort(groups, {}, [](const RankGroup& group) { return group[0]->rank; });
  return groups;
}

}  // namespace fastmon
