#include "estimate/command/stages.h"

#include <algorithm>

namespace fastmon {
namespace {

// PyTorch sends through the group's communicator, or through one that it makes for the pair.
bool carries(const StageLink& link, const Transfer& transfer) {
  const bool in_group = link.group.size == transfer.group_size && link.group.rank == transfer.rank &&
                        link.peer == transfer.peer;
  const bool in_pair = link.group.size == 2 && (link.group.rank == 0) == (transfer.rank < transfer.peer);
  return in_group || in_pair;
}

}  // namespace

std::set<int> neighbouring_stages(const RankModel& model, const std::vector<Transfer>& transfers,
                                  bool known_pipeline) {
  // Where the dataflow does not tell, a ring differs from a pipeline in that its first rank receives too.
  const bool all_count =
      model.links.empty() && (known_pipeline || std::ranges::all_of(transfers, &Transfer::sends));
  std::set<int> ranks;
  for (const Transfer& transfer : transfers) {
    if (all_count ||
        std::ranges::any_of(model.links, [&](const StageLink& link) { return carries(link, transfer); }))
      ranks.insert(transfer.job_peer);
  }
  return ranks;
}

}  // namespace fastmon
