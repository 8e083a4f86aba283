// Finds weights that a forward pass first replaces by a blend with their old selves, as MoCo does with
// `key.data = key.data * m + query.data * (1 - m)`. The dataflow takes them for values derived from other
// weights, like those of weight normalization, so they count toward the remainder.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>

#include "analyzer/infer/tensors/live_allocations.h"
#include "fastmon/events.h"

namespace fastmon {

class ReboundWeights {
 public:
  void begin_step(uint64_t first_serial) {
    *this = {};
    first_serial_ = first_serial;
  }

  void add_forward(const Event& event, LiveAllocations& live) {
    if (const auto* operands = event.as<Operands>()) {
      for (const Operand& tensor : operands->tensors) {
        const Allocation* allocation = range_holding(live, tensor.address);
        if (allocation != nullptr && allocation->serial < first_serial_) read_.insert(allocation->serial);
      }
    } else if (const auto* gemm = event.as<Gemm>(); gemm != nullptr && gemm->batch == 1) {
      add_weight(range_holding(live, gemm->a), gemm->type);
    } else if (const auto* convolution = event.as<Convolution>()) {
      add_weight(range_holding(live, convolution->weights), convolution->type);
    }
  }

  void freed(const Allocation& allocation) {
    if (read_.erase(allocation.serial) > 0 && !allocation.gathered) replaced_sizes_.insert(allocation.bytes);
    elements_.erase(allocation.serial);
  }

  // Of those that are still alive.
  int64_t elements() const {
    int64_t total = 0;
    for (const auto& [serial, elements] : elements_) total += elements;
    return total;
  }

 private:
  void add_weight(const Allocation* weight, DataType type) {
    if (weight == nullptr || weight->serial < first_serial_ || weight->gathered || !is_floating(type)) return;
    if (replaced_sizes_.contains(weight->bytes))
      elements_[weight->serial] = weight->bytes * 8 / bits_of(type);
  }

  uint64_t first_serial_ = 0;
  std::unordered_set<uint64_t> read_;  // Allocations from before the step that its forward pass has read.
  std::unordered_set<int64_t> replaced_sizes_;
  std::unordered_map<uint64_t, int64_t> elements_;  // By serial.
};

}  // namespace fastmon
