// Evidence of an update that needs no kernel's name: weights are written, and gradients are dropped.
#pragma once

#include <cstdint>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "fastmon/events.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

class UpdateWatch {
 public:
  // True if the event shows that the latest launch writes a weight.
  bool add(const Event& event, const KernelTable& kernels);

  // How many of the backward pass's blocks other threads have freed since the last take, if that was most of
  // them.
  int64_t take_dropped_gradients();

  // Whether a write to a weight would have been seen.
  bool sees_writes() const { return watching_ && operands_seen_ && !weights_.empty(); }

  bool watching() const { return watching_; }
  void stop() { *this = UpdateWatch(false); }

  UpdateWatch() = default;

 private:
  explicit UpdateWatch(bool watching) : watching_(watching) {}

  void add_weight(Address address);
  void add_memory(const TensorMemory& block, bool backward);
  bool writes_weight(const Operands& operands);
  bool holds_weight(Address address, int64_t bytes) const;

  bool watching_ = true;
  bool operands_seen_ = false, frees_seen_ = false, casting_ = false;
  std::set<Address> weights_;                   // Live tensors that a forward matmul took as its weight.
  std::unordered_map<Address, Address> casts_;  // From a copy in another type to its source.
  std::unordered_set<Address> gradients_;
  int64_t dropped_ = 0;
};

}  // namespace fastmon
