#include "analyzer/infer/job/layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "analyzer/infer/tensors/weights/disjoint_sets.h"

namespace fastmon {
namespace {

using Member = std::pair<uint64_t, int32_t>;  // A communicator's hash, and a rank within it.

struct Pipelines {
  std::vector<int> stages;  // Of each share.
  int depth = 1;
  bool whole = true;  // Every stage of some pipeline is among the shares.
};

// Ranks that pass activations on form a chain. Its stages are numbered from the one that only sends, or,
// where the chain is a ring of interleaved stages, from the lowest rank.
Pipelines follow_links(std::span<const RankShare> ranks) {
  std::map<Member, size_t> shares;
  for (size_t i = 0; i < ranks.size(); ++i) {
    for (const StageLink& link : ranks[i].model->links) shares[{link.group.hash, link.group.rank}] = i;
  }
  std::vector<std::vector<size_t>> next(ranks.size());
  std::vector<bool> receives(ranks.size()), open(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    for (const StageLink& link : ranks[i].model->links) {
      const auto peer = shares.find({link.group.hash, link.peer});
      if (!link.sends) receives[i] = true;
      if (peer == shares.end()) {
        open[i] = true;
      } else if (link.sends) {
        next[i].push_back(peer->second);
      }
    }
  }

  Pipelines result{.stages = std::vector<int>(ranks.size(), -1), .whole = false};
  const auto walk_from = [&](size_t first) {
    std::vector<size_t> chain{first};
    result.stages[first] = 0;
    bool whole = true;
    for (size_t i = 0; i < chain.size(); ++i) {
      whole = whole && !open[chain[i]];
      for (const size_t later : next[chain[i]]) {
        if (result.stages[later] >= 0) continue;
        result.stages[later] = result.stages[chain[i]] + 1;
        result.depth = std::max(result.depth, result.stages[later] + 1);
        chain.push_back(later);
      }
    }
    result.whole = result.whole || whole;
  };
  for (const bool rings : {false, true}) {
    for (size_t i = 0; i < ranks.size(); ++i) {
      if (result.stages[i] < 0 && (rings || !receives[i])) walk_from(i);
    }
  }
  // A chain that lacks its start cannot be numbered, unless its communicator is the pipeline itself.
  for (size_t i = 0; i < ranks.size(); ++i) {
    const std::vector<StageLink>& links = ranks[i].model->links;
    if (result.whole && !links.empty() && links[0].group.size == result.depth && open[i]) {
      result.stages[i] = links[0].group.rank;
    }
  }
  return result;
}

// One process that puts its layers on several devices copies activations from each to the next.
std::optional<Pipelines> follow_copies(std::span<const RankShare> ranks) {
  const auto copying =
      std::ranges::count_if(ranks, [](const RankShare& r) { return r.model->copies_onward; });
  if (ranks.size() < 2 || copying + 1 < std::ssize(ranks)) return std::nullopt;
  Pipelines result{.stages = std::vector<int>(ranks.size()), .depth = static_cast<int>(ranks.size())};
  std::iota(result.stages.begin(), result.stages.end(), 0);
  return result;
}

int widest(std::span<const RankShare> ranks, Group RankModel::*group) {
  int size = 1;
  for (const RankShare& share : ranks) size = std::max(size, (share.model->*group).size);
  return size;
}

std::string name_of(const Parallelism& split) {
  // Context parallelism takes its ranks from the replicas where it can, and otherwise from the shards.
  const int context = *split.context;
  const bool from_replicas = *split.replicate % context == 0;
  const std::pair<const char*, int> axes[] = {
      {"DP", *split.replicate / (from_replicas ? context : 1)},
      {"FSDP", *split.shard / (from_replicas ? 1 : context)},
      {"CP", context},
      {"TP", *split.tensor},
      {"PP", *split.pipeline},
  };
  std::string name;
  for (const auto& [axis, size] : axes) {
    if (size > 1) name += (name.empty() ? "" : " × ") + std::string(axis) + " " + std::to_string(size);
  }
  if (!from_replicas) name += " (shards span CP)";
  if (*split.expert > 1) name += " with EP " + std::to_string(*split.expert);
  return name;
}

std::string name_of(const Place& place, const Parallelism& split) {
  const struct {
    const char* axis;
    int size, index;
  } axes[] = {
      {"dp", *split.replicate * *split.shard / *split.context, place.data},
      {"cp", *split.context, place.context},
      {"ep", *split.expert, place.expert},
      {"tp", *split.tensor, place.tensor},
      {"pp", *split.pipeline, place.stage},
  };
  std::string name;
  for (const auto& [axis, size, index] : axes) {
    if (size > 1) name += (name.empty() ? "" : " ") + std::string(axis) + " " + std::to_string(index);
  }
  return name;
}

// Ranks that work on one batch share a data-parallel index: those joined by a pipeline, a tensor group
// or a context group.
std::vector<Place> place_ranks(std::span<const RankShare> ranks, const Pipelines& pipelines,
                               const Parallelism& split) {
  DisjointSets batches(ranks.size());
  std::map<uint64_t, size_t> by_group;
  std::map<std::pair<Member, int32_t>, size_t> by_link;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const RankModel& model = *ranks[i].model;
    for (const Group& group : {model.tensor, model.context}) {
      if (group.size > 1) batches.join(i, by_group.try_emplace(group.hash, i).first->second);
    }
    for (const StageLink& link : model.links) {
      const auto [low, high] = std::minmax(link.group.rank, link.peer);
      batches.join(i, by_link.try_emplace({{link.group.hash, low}, high}, i).first->second);
    }
  }
  const bool one_axis = *split.tensor * *split.pipeline * *split.context == 1;
  std::map<size_t, int> indices;
  std::vector<Place> places;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const RankModel& model = *ranks[i].model;
    const size_t batch = *split.replicate * *split.shard == 1 ? 0 : batches.find(i);
    const int data = indices.try_emplace(batch, indices.size()).first->second;
    Place& place = places.emplace_back(Place{one_axis ? ranks[i].rank : data, model.context.rank,
                                             model.expert.rank, model.tensor.rank, pipelines.stages[i]});
    place.name = name_of(place, split);
  }
  return places;
}

}  // namespace

Layout find_layout(std::span<const RankShare> ranks, int world_size) {
  if (world_size <= 1) return {{1, 1, 1, 1, 1, 1, ""}, std::vector<Place>(ranks.size())};
  if (ranks.empty() || !std::ranges::all_of(ranks, [](const RankShare& r) { return r.model->sees_layout; })) {
    return {};
  }
  const Pipelines pipelines = follow_copies(ranks).value_or(follow_links(ranks));
  if (!pipelines.whole) return {.doubt = "the other pipeline stages are not seen"};

  Parallelism split{.shard = widest(ranks, &RankModel::shard),
                    .tensor = widest(ranks, &RankModel::tensor),
                    .pipeline = pipelines.depth,
                    .context = widest(ranks, &RankModel::context),
                    .expert = widest(ranks, &RankModel::expert)};
  const int64_t one_copy = int64_t{*split.shard} * *split.tensor * *split.pipeline;
  if (world_size % one_copy != 0 ||
      world_size % (int64_t{*split.context} * *split.tensor * *split.pipeline) != 0) {
    return {.doubt = "the groups that the ranks form do not divide the world evenly"};
  }
  split.replicate = static_cast<int>(world_size / one_copy);
  split.name = name_of(split);

  Layout layout{split, place_ranks(ranks, pipelines, split)};
  const bool unconfirmed = std::ranges::any_of(ranks, [](const RankShare& share) {
    return share.model->local_trainable.value > 0 && !share.model->reduces_gradients;
  });
  if (*split.replicate > 1 && unconfirmed) {
    layout.doubt = "the ranks are taken as replicas, though NCCL was not seen to sum all their gradients";
  }
  return layout;
}

}  // namespace fastmon
