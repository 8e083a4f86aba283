// Decides in which steps to follow the dataflow, and keeps what they showed.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "analyzer/infer/tensors/weights/census.h"

namespace fastmon {

class WeightWatch {
 public:
  WeightWatch(const KernelTable& kernels, LiveAllocations& live) : kernels_(kernels), live_(live) {}

  bool wants_operands() const { return watching_; }
  bool following() const { return following_; }

  void begin_step(uint64_t next_serial);
  void add(const Event& event, uint64_t next_serial);
  void allocated(Allocation& allocation);
  void freed(const Allocation& allocation);

  // After the step's last launch, and before what it frees afterwards. Returns the step's tokens, or -1.
  int64_t end_work();

  // Empty until a step has shown weights.
  const std::optional<RankModel>& model() const { return model_; }
  std::optional<int64_t> activation_bytes_per_block() const { return activation_bytes_per_block_; }

 private:
  void learn_sizes(const Event& event);
  void note_saved_activations();
  void adopt(Census census);
  void notice_changes();

  const KernelTable& kernels_;
  LiveAllocations& live_;
  Exchanges exchanges_;
  TokenCount tokens_;
  std::optional<Dataflow> dataflow_;
  KernelId kernel_ = 0;
  bool watching_ = true, following_ = false, saw_operands_ = false;
  int steps_followed_ = 0, steps_unchanged_ = 0;
  uint64_t first_serial_ = 0;
  std::optional<RankModel> model_;

  // Signs that the model is no longer the one that was counted.
  int64_t forward_matmuls_ = 0, backward_matmuls_ = 0;
  double counted_backward_share_ = 0;
  int steps_training_more_ = 0, steps_without_weights_ = 0;
  bool weights_freed_ = false;

  std::vector<Allocation> saved_;  // What the step had made when its first backward pass began.
  bool saved_noted_ = false;
  std::optional<int64_t> activation_bytes_per_block_;
};

}  // namespace fastmon
