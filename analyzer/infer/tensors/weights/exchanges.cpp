#include "analyzer/infer/tensors/weights/exchanges.h"

#include <algorithm>

namespace fastmon {

void Exchanges::add(const Communicator& communicator) {
  if (communicator.size < 2 || communicator.rank < 0 || communicator.rank >= communicator.size) return;
  exchanges_[communicator.id].group = {communicator.hash, communicator.rank, communicator.size};
}

Exchange* Exchanges::find(uint32_t id) {
  const auto found = exchanges_.find(id);
  return found == exchanges_.end() ? nullptr : &found->second;
}

Group Exchanges::group_of(uint32_t id) const {
  const auto found = exchanges_.find(id);
  return found == exchanges_.end() ? Group{} : found->second.group;
}

uint64_t Exchanges::bit_of(Exchange& exchange) {
  if (exchange.bit == 0 && bits_ < 64) exchange.bit = uint64_t{1} << bits_++;
  return exchange.bit;
}

bool Exchanges::is_all_to_all(const std::vector<Collective>& calls, int ranks) {
  std::set<std::pair<int32_t, CollectiveKind>> ways;
  for (const Collective& call : calls) ways.emplace(call.peer, call.kind);
  return std::ssize(ways) == 2 * int64_t{ranks};
}

void Exchanges::carried_activations(uint32_t id, CollectiveKind kind) { pending_.emplace(id, kind); }

void Exchanges::attention_follows() {
  for (const auto& [id, kind] : pending_) exchanges_[id].feeds_attention = true;
  pending_.clear();
}

void Exchanges::weights_follow() {
  for (const auto& [id, kind] : pending_) {
    exchanges_[id].dispatches |= kind == CollectiveKind::kAllToAll;
    exchanges_[id].gathers_activations |= kind == CollectiveKind::kAllGather;
  }
  pending_.clear();
}

void Exchanges::begin_step() {
  pending_.clear();
  // The first step may hold the end of the set-up, where a gathered weight can pass for an activation.
  const bool after_first = ++steps_ == 2;
  for (auto& [id, exchange] : exchanges_) {
    exchange.reduced_in_step = 0;
    if (after_first) exchange.feeds_attention = exchange.gathers_activations = false;
  }
}

}  // namespace fastmon
