// What each communicator is for, told from what it carries and from the work that follows.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "analyzer/infer/tensors/weights/rank_model.h"

#include "fastmon/events.h"

namespace fastmon {

struct Exchange {
  Group group;
  uint64_t bit = 0;              // Its place in a set of communicators; 0 past the 64th to sum gradients.
  bool sums_matmuls = false;     // Tensor parallelism.
  bool feeds_attention = false;  // Context parallelism.
  bool dispatches = false;       // An all-to-all of activations that weights then multiply.
  bool gathers_activations = false;
  bool one_way = false;              // Some call only sends or only receives, as no ring's does.
  std::map<int32_t, bool> peers;     // Whether this rank sends first, as an earlier stage does.
  std::set<int64_t> reduced_counts;  // Outside the forward pass.
  int64_t reduced_in_step = 0;
};

class Exchanges {
 public:
  void add(const Communicator& communicator);

  // Null for one that is not known or that has a single rank.
  Exchange* find(uint32_t id);
  const std::map<uint32_t, Exchange>& all() const { return exchanges_; }
  Group group_of(uint32_t id) const;

  uint64_t bit_of(Exchange& exchange);

  // Whether the calls of one NCCL group, all on one communicator, reach every rank both ways.
  static bool is_all_to_all(const std::vector<Collective>& calls, int ranks);

  void carried_activations(uint32_t id, CollectiveKind kind);
  void attention_follows();
  void weights_follow();
  void begin_step();

 private:
  std::map<uint32_t, Exchange> exchanges_;
  std::set<std::pair<uint32_t, CollectiveKind>> pending_;
  int bits_ = 0;
  int64_t steps_ = 0;
};

}  // namespace fastmon
