// Counts trainable parameters in a profiler's trace, which has no addresses: from the gradients that
// autograd hands over, or else from those that the backward pass all-reduces.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "analyzer/infer/steps/segment.h"
#include "analyzer/infer/tensors/weights/rank_model.h"
#include "fastmon/kernel_table.h"

namespace fastmon {

class GradientCount {
 public:
  explicit GradientCount(const KernelTable& kernels) : kernels_(kernels) {}

  void add(const Segment& segment);
  RankModel result() const;

 private:
  struct Pass {
    std::vector<WeightShape> gradients;
    int64_t elements = 0, reduced_elements = 0, reduced_bytes = 0;
    bool shapeless = false;
  };

  void add(const Event& event);
  void add(const Collective& collective, Phase phase);
  void end_pass();

  const KernelTable& kernels_;
  Pass pass_, largest_;
  bool in_backward_ = false, partial_ = false, saw_whole_step_ = false;
  int64_t whole_pass_elements_ = 0;
  bool passes_differ_ = false, fused_tables_ = false, splits_model_ = false, passes_activations_ = false,
       shards_weights_ = false;
  std::vector<bool> kernels_seen_;
};

}  // namespace fastmon
