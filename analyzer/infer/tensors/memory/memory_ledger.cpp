#include "analyzer/infer/tensors/memory/memory_ledger.h"

#include <algorithm>
#include <numeric>

namespace fastmon {
namespace {

int64_t& part(MemorySplit& split, MemoryCategory category) { return split[static_cast<size_t>(category)]; }

void sort(const Block& block, MemoryCategory category, MemorySplit& split) {
  part(split, category) += block.tensor_bytes();
  part(split, MemoryCategory::kOther) += block.bytes - block.tensor_bytes();
}

// A bucket that is replaced after the first step no longer holds gradients, however late it is freed.
bool was_replaced(const Block& freed, const Moment& now, const Moment& peak) {
  return freed.communicated && freed.born == Phase::kUnknown && peak.step > 0 && now.phase != Phase::kUnknown;
}

const char* phase_name(const Moment& moment) {
  switch (moment.phase) {
    case Phase::kForward:
      return "forward";
    case Phase::kBackward:
      return "backward";
    case Phase::kOptimizer:
      return "optimizer";
    default:
      return moment.step == 0 ? "start-up" : "between steps";
  }
}

}  // namespace

void MemoryLedger::allocate(const Block& block, const TensorMemory& totals, const Moment& now) {
  allocated_ += block.bytes;
  refused_ = false;
  note_totals(totals, now);
}

void MemoryLedger::release(const Block* block, const TensorMemory& totals, const Moment& now) {
  allocated_ += totals.bytes;
  if (block != nullptr && block->serial < peak_.next_serial) {
    const MemoryCategory category = category_of(*block, false);
    const bool bucket = category == MemoryCategory::kGradients && was_replaced(*block, now, peak_);
    sort(*block, bucket ? MemoryCategory::kCommunication : category, freed_since_peak_);
  }
  if (block != nullptr && curve_.holds(*block)) curve_.sort(*block, category_of(*block, false));
  note_totals(totals, now);
}

void MemoryLedger::note_totals(const TensorMemory& totals, const Moment& now) {
  if (totals.allocated_bytes >= 0) {
    has_totals_ = true;
    allocated_ = totals.allocated_bytes;
    reserved_ = totals.reserved_bytes;
    // Only now are both sides up to date: the driver's call comes before the allocator's report.
    if (totals.bytes > 0) outside_ = std::max(outside_, device_ - reserved_);
  }
  if (allocated_ > peak_allocated_) {
    peak_allocated_ = allocated_;
    peak_ = now;
    reserved_at_peak_ = reserved_;
    freed_since_peak_ = {};
  }
  peak_reserved_ = std::max(peak_reserved_, reserved_);
  if (!has_totals_ && !has_pools_) return;
  if (curve_.sampling()) curve_.add({now.time_ns, allocated_, reserved_, now.phase}, now.next_serial);
  step_.peak_allocated_bytes = std::max(step_.peak_allocated_bytes, allocated_);
  step_.peak_reserved_bytes = std::max(step_.peak_reserved_bytes, reserved_);
  if (step_.least_allocated_bytes < 0 || allocated_ < step_.least_allocated_bytes) {
    step_.least_allocated_bytes = allocated_;
  }
}

void MemoryLedger::add(const DeviceMemory& memory) {
  if (memory.failed) {
    // However often the driver refuses one request, the allocator empties its cache and retries once.
    if (!refused_ && has_totals_) {
      ++retries_;
      ++step_.allocator_retries;
    }
    refused_ = true;
    return;
  }
  has_pools_ = has_pools_ || memory.pooled;
  (memory.pooled ? pooled_ : device_) += memory.bytes;
  peak_device_ = std::max(peak_device_, device_ + pooled_);
}

void MemoryLedger::enter(const Moment& now) {
  if (now.phase == Phase::kBackward) {
    backward_serial_ = now.next_serial;
    lasting_serial_ = step_serial_;
  }
  if (now.phase == Phase::kOptimizer) optimizer_serial_ = now.next_serial;
}

void MemoryLedger::begin_step(const Moment& now) {
  step_serial_ = now.next_serial;
  step_ = {};
  if (!has_totals_ && !has_pools_) return;
  step_.peak_allocated_bytes = allocated_;
  step_.peak_reserved_bytes = reserved_;
}

MemoryCategory MemoryLedger::category_of(const Block& block, bool alive) const {
  using enum MemoryCategory;
  if (block.holds_weights) return kParameters;
  if (block.gathered) return kCommunication;
  if (block.averaged) return kOther;

  const bool traced = block.serial < traced_serial_;
  const bool from_backward = block.born == Phase::kBackward || block.written_in_backward;
  const bool reached_optimizer = traced ? block.used_by_optimizer : block.serial < optimizer_serial_;
  // Gradients only pass through a buffer that is filled again and again, or that is far too large for them.
  const bool bucket =
      block.refilled || (block.used_bytes > 0 && block.used_bytes < block.bytes / 2 - kLargestSlack);
  if (from_backward && reached_optimizer) return bucket ? kCommunication : kGradients;

  const bool met_backward = block.serial < backward_serial_;
  const bool lasts = alive || block.serial < lasting_serial_;
  if (lasts && block.used_by_optimizer) return kOptimizerState;
  if (block.communicated && (lasts || block.born != Phase::kForward || block.written_in_backward)) {
    return kCommunication;
  }
  if (block.born == Phase::kForward && !lasts && (met_backward || backward_serial_ == 0)) return kActivations;
  return lasts ? kOther : kTemporaries;
}

void MemoryLedger::describe_device(RankMemory& memory, int64_t card_bytes) const {
  if (peak_device_ < 0) {
    const char* reason = "the trace does not hold the driver's allocations";
    memory.peak_device_bytes.reason = memory.outside_allocator_bytes.reason = reason;
  } else {
    memory.peak_device_bytes.value = peak_device_;
    if (has_pools_)
      memory.peak_device_bytes.weaken(Certainty::kLowerBound, "the driver's pools keep more than they lend");
    if (has_totals_) memory.allocator_retries = retries_;
    if (has_totals_ || has_pools_) {
      memory.outside_allocator_bytes = {
          has_totals_ ? std::max<int64_t>(outside_, 0) : peak_device_ - peak_allocated_,
          Certainty::kLowerBound, "the CUDA context's own memory is not seen"};
    }
  }
  const int64_t taken = std::max(peak_device_, peak_reserved_);
  if (card_bytes <= 0 || taken < 0) {
    memory.headroom_bytes.reason =
        taken < 0 ? "the memory taken is not known" : "the card's size is not known";
    return;
  }
  memory.headroom_bytes = {std::max<int64_t>(card_bytes - taken, 0), Certainty::kUpperBound,
                           "the CUDA context and other processes take some of it"};
}

RankMemory MemoryLedger::result(const LiveBlocks& live, int64_t card_bytes) const {
  RankMemory memory;
  describe_device(memory, card_bytes);
  if (peak_allocated_ < 0) {
    memory.peak_allocated_bytes.reason = memory.peak_reserved_bytes.reason =
        "the trace holds no allocator events";
    return memory;
  }
  memory.peak_allocated_bytes.value = peak_allocated_;
  if (peak_reserved_ >= 0) {
    memory.peak_reserved_bytes.value = peak_reserved_;
  } else if (has_pools_) {
    memory.peak_reserved_bytes = {peak_allocated_, Certainty::kLowerBound,
                                  "the driver's pools keep more than they lend"};
  } else {
    memory.peak_reserved_bytes.reason = "the trace holds no allocator totals";
    memory.peak_allocated_bytes.weaken(Certainty::kLowerBound,
                                       "what was allocated before the trace began is not in it");
  }

  MemoryPeak& peak = memory.peak.emplace(MemoryPeak{.phase = phase_name(peak_)});
  if (peak_.phase != Phase::kUnknown) peak.step = peak_.step;
  if (reserved_at_peak_ >= 0) peak.unused_cache_bytes = reserved_at_peak_ - peak_allocated_;
  memory.curve = curve_.result(traced_serial_ > 0 ? &live : nullptr,
                               [this](const Block& block) { return category_of(block, true); });
  if (traced_serial_ == 0) return memory;

  MemorySplit split = freed_since_peak_;
  for (const auto& [address, block] : live) {
    if (block.serial < peak_.next_serial) sort(block, category_of(block, true), split);
  }
  // Lost records leave bytes that no block accounts for.
  const int64_t unexplained = peak_allocated_ - std::accumulate(split.begin(), split.end(), int64_t{0});
  if (unexplained >= 0 && unexplained <= peak_allocated_ / 100) {
    part(split, MemoryCategory::kOther) += unexplained;
    peak.split = split;
  }
  return memory;
}

}  // namespace fastmon
