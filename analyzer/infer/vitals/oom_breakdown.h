// What filled the card when an allocation failed. The step in which that happens never ends, so its blocks
// are sorted by when they were made, not by what they turn out to be for. That makes the split an estimate.
#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "analyzer/infer/tensors/live_allocations.h"
#include "analyzer/infer/tensors/memory/rank_memory.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

class OomBreakdown {
 public:
  // `in_training`: the events to come follow a step, and not the program's start.
  OomBreakdown(const KernelTable& kernels, bool in_training)
      : kernels_(kernels), phase_(in_training ? Phase::kForward : Phase::kUnknown) {}

  // First the blocks of the events that have been cut into steps, then the events since.
  void add(const Allocation& block, std::optional<MemoryCategory> category);
  void add(const Event& event);

  // Adds up to `allocated_bytes`. Absent if the blocks do not.
  std::optional<MemorySplit> split(int64_t allocated_bytes) const;

 private:
  struct Held {
    Address address = 0;
    int64_t bytes = 0;
    std::optional<MemoryCategory> category;
    Phase born = Phase::kUnknown;  // kUnknown: in start-up. kOptimizer: after a backward pass.
    int64_t pass = 0;
    bool filled = false, written = false, received = false;
    uint64_t serial = 0;  // In order of allocation.
    Address source = 0;   // The largest block beside it in the first kernel that touched it.
    bool factor = false;  // A matmul took it as its weight or bias.

    Address end() const { return address + static_cast<Address>(bytes); }
  };

  struct Weights {
    std::set<int64_t> sizes;
    int64_t bytes = 0;
    bool have_state = false;
  };

  void follow_phase(const Event& event);
  void touch(Address address, bool fill);
  void trace_sources(const Operands& operands);
  Held* original_of(Held* block);
  void add_matmul(Address weight, Address bias, Held* data);
  Held* input_of(const Convolution& convolution);
  bool is_batch(const Held& block) const;
  bool is_weight(const Held& block) const;
  MemoryCategory category_of(const Held& block, const Weights& weights) const;

  const KernelTable& kernels_;
  std::map<Address, Held> blocks_;
  Phase phase_;
  int64_t pass_ = 0;
  uint64_t serials_ = 0;
  std::optional<uint64_t> batch_serial_;  // What start-up made from here on is the first pass's data.
  bool filling_ = false, sees_operands_ = false, gathers_ = false;
};

}  // namespace fastmon
