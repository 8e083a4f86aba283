// Follows one rank's tensors through its steps.
#pragma once

#include <memory>

#include "analyzer/infer/kernels/kernel_table.h"
#include "analyzer/infer/steps/segment.h"
#include "analyzer/infer/tensors/tensor_result.h"

namespace fastmon {

class TensorInference {
 public:
  explicit TensorInference(const KernelTable& kernels);
  ~TensorInference();

  // Takes every segment of the rank, in order.
  void add(const Segment& segment);

  // False once the model is known, when Operands events are no longer worth their cost.
  bool wants_operands() const;

  // What the segments so far show.
  TensorResult result() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fastmon
