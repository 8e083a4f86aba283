#include "analyzer/infer/work/collective_runs.h"

#include <algorithm>

#include "analyzer/infer/hash.h"

namespace fastmon {
namespace {

using enum CollectiveKind;

bool point_to_point(CollectiveKind kind) { return kind == kSend || kind == kReceive; }

// The whole buffer, as nccl-tests reckons it.
int64_t bytes_moved(const Collective& call, int32_t ranks) {
  constexpr int64_t kMostElements = int64_t{1} << 38, kMostRanks = 1 << 20;
  const bool per_rank = call.kind == kAllGather || call.kind == kReduceScatter || call.kind == kAllToAll ||
                        call.kind == kGather || call.kind == kScatter;
  if (call.count < 0 || call.count > kMostElements || call.type == DataType::kUnknown) return -1;
  if (per_rank && (ranks <= 0 || ranks > kMostRanks)) return -1;
  return bytes_of(call.type, call.count) * (per_rank ? ranks : 1);
}

}  // namespace

void CollectiveRuns::add_group(std::span<const Collective> calls, std::vector<CollectiveRun>& runs) {
  const auto first = static_cast<std::ptrdiff_t>(runs.size());
  for (const Collective& call : calls) {
    const auto done =
        std::ranges::find(runs.begin() + first, runs.end(), call.communicator, &CollectiveRun::communicator);
    if (done == runs.end()) runs.push_back(run_of(calls, call.communicator));
  }
}

CollectiveRun CollectiveRuns::run_of(std::span<const Collective> calls, uint32_t communicator) {
  const auto size = sizes_.find(communicator);
  const int32_t ranks = size == sizes_.end() ? 0 : size->second;
  const auto& first = *std::ranges::find(calls, communicator, &Collective::communicator);
  const auto count = [&](CollectiveKind kind) {
    return std::ranges::count_if(calls, [&](const Collective& call) {
      return call.communicator == communicator && call.kind == kind;
    });
  };

  CollectiveRun run{.kind = first.kind, .type = first.type, .communicator = communicator, .bytes = 0};
  // NCCL's callers spell all-to-all as a send to and a receive from every rank.
  const bool all_to_all =
      ranks > 1 && count(kSend) == ranks && count(kReceive) == ranks &&
      std::ranges::any_of(calls, [&](const auto& call) { return call.peer != first.peer; });
  if (all_to_all) run.kind = kAllToAll;
  if (point_to_point(run.kind)) {
    run.peer = first.peer;
    run.sequence = sequences_[hash_of(communicator, first.kind, first.peer)];
  } else {
    run.sequence = sequences_[communicator]++;
  }

  for (const Collective& call : calls) {
    if (call.communicator != communicator) continue;
    if (point_to_point(call.kind)) {
      if (!all_to_all) ++sequences_[hash_of(communicator, call.kind, call.peer)];
      // A link carries both directions at once, so one of them counts.
      if (call.kind != (all_to_all ? kSend : first.kind)) continue;
    }
    const int64_t bytes = bytes_moved(call, ranks);
    if (bytes < 0 || run.bytes < 0 || __builtin_add_overflow(run.bytes, bytes, &run.bytes)) run.bytes = -1;
  }
  return run;
}

CollectiveRun CollectiveRuns::unexplained(CollectiveKind kind) {
  const Collective call{.kind = kind};
  return run_of({&call, 1}, 0);
}

}  // namespace fastmon
