// Evidence of an update that needs no mark and no kernel's name: after a backward pass, weights are written
// and gradients are freed.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "analyzer/infer/steps/operation.h"
#include "analyzer/infer/steps/weight_addresses.h"

namespace fastmon::steps {

class UpdateWatch {
 public:
  WeightAddresses& weights() { return weights_; }
  const WeightAddresses& weights() const { return weights_; }

  void add(const TensorMemory& memory, bool backward);
  void begin_backward();

  // Takes each operation between a backward pass and the next forward pass. Operands are recorded only in
  // windows, so elsewhere a kernel writes weights if it runs as often as it did when it was seen to.
  void add(Operation& operation);

  // Takes the operands of such an operation. `named`: a mark or its name says that it is an optimizer's.
  void add(Operation& operation, const Operands& operands, bool named);

  // The H2D copy of an optimizer that runs on the CPU.
  void add(Operation& operation, const Launch& copy);

  // The set of weights that the update under way belongs to, for one that is named and for one that is not.
  uint32_t set_of_optimizer(const std::vector<uint32_t>& gradient_shapes);
  uint32_t set_of_writes(uint32_t gradient_shapes);
  void end_optimizer() { set_ = 0; }

  int32_t take_freed_gradients() { return std::exchange(freed_gradients_, 0); }

  // Better evidence has been seen, so the gradients need no following.
  void stop_counting_frees();

 private:
  struct Writer {
    int32_t launches = 0;   // Since the latest backward pass.
    int32_t witnessed = 0;  // How many of them had run when the last one wrote a weight.
    int32_t least = 0;      // The fewest that an earlier update had. 0: it has never written one.
  };

  void note_write(Operation& operation, bool writes);

  WeightAddresses weights_;
  std::unordered_map<uint32_t, Writer> writers_;  // By token.
  std::vector<Address> written_;                  // By the named update under way.
  uint64_t first_weight_written_ = 0;
  std::unordered_map<uint32_t, uint64_t> first_weight_by_shapes_;
  uint32_t set_ = 0, known_set_ = 0;
  std::unordered_set<Address> gradients_;
  int32_t freed_gradients_ = 0;
  bool counts_frees_ = true;
};

}  // namespace fastmon::steps
