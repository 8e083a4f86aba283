// Which rank of its job a device is, as live lines and the report both reckon it.
#pragma once

#include <optional>
#include <span>

#include "fastmon/events.h"

namespace fastmon {

struct RankIdentity {
  std::optional<int> rank, world_size;
};

// `communicators` are the device's own. It is number `ordinal` of the `devices` that did work in the process.
inline RankIdentity identify_rank(const ProcessInfo& process, std::span<const Communicator> communicators,
                                  int ordinal, int devices) {
  const Communicator* widest = nullptr;
  for (const Communicator& communicator : communicators) {
    const bool valid = communicator.rank >= 0 && communicator.rank < communicator.size;
    if (valid && (widest == nullptr || communicator.size > widest->size)) widest = &communicator;
  }
  // A launcher counts its own processes, and each of them may start more or drive several devices.
  const int processes = process.world_size.value_or(1);
  if (widest != nullptr && (!process.rank || widest->size > processes)) return {widest->rank, widest->size};
  // Beside other processes, a second device is more often a stray tensor than a rank.
  if (devices > 1 && processes == 1) return {ordinal, devices};
  return {process.rank, process.world_size};
}

}  // namespace fastmon
