// Tells, without the kernels' operands, whether a step does work of a kind that no window has covered.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>

#include "analyzer/infer/tensors/live_allocations.h"
#include "analyzer/infer/tensors/weights/token_count.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

class Dataflow;

class Coverage {
 public:
  Coverage(const KernelTable& kernels, LiveAllocations& live) : kernels_(kernels), live_(&live) {}

  // A copy must be given the copies of what it follows.
  void rebind(LiveAllocations& live) { live_ = &live; }

  void begin_step(uint64_t first_serial);

  // `dataflow` is null outside the steps that are followed.
  void add(const Event& event, Phase phase, const Dataflow* dataflow);
  void allocated(const Allocation& allocation) { gradients_ += allocation.born == Phase::kBackward ? 1 : 0; }
  void freed(const Allocation& allocation) { gradients_ -= allocation.born == Phase::kBackward ? 1 : 0; }

  // Returns whether the step was unlike all that had been covered before it.
  bool end_step(bool followed);

  // What was usual for the earlier weights says nothing of the new ones.
  void begin_segment() { ranges_ = {}; }

  int64_t launches() const { return launches_; }  // In the step.

  // Whether work that no window has covered has come in more than one step.
  bool lacks_recurring_work() const { return unusual_steps_ > 1; }

  // Of what such work multiplies in the place of a weight.
  int64_t uncovered_elements() const;

  // Whether it has matmuls of new shapes.
  bool lacks_layers() const { return !uncovered_layers_.empty(); }

  // Whether it computes more gradients.
  bool trains_more() const { return steps_training_more_ > 1; }

 private:
  // Counts that a longer batch leaves as they are.
  enum Count : uint8_t { kMatmuls, kWeightGradients, kLiveGradients, kUpdates, kCounts };

  struct Range {
    int64_t least = INT64_MAX, most = 0;
  };

  struct Sighting {
    int steps = 0;
    uint64_t latest_step = 0;
  };

  void add_matmul(Address weight, Layer layer, Phase phase, const Dataflow* dataflow);

  const KernelTable& kernels_;
  LiveAllocations* live_;

  std::array<int64_t, kCounts> counts_{};
  std::array<Range, kCounts> ranges_;
  std::set<Layer> layers_;
  std::set<int64_t> activation_sides_;  // Of matmuls without a weight, whose other side may vary.
  std::map<Layer, Sighting> uncovered_layers_;

  uint64_t step_ = 0, first_serial_ = 0, previous_first_serial_ = 0;
  int64_t gradients_ = 0, launches_ = 0;
  bool met_new_weight_ = false;
  int64_t unusual_steps_ = 0, steps_training_more_ = 0;
};

}  // namespace fastmon
