#include "analyzer/infer/tensors/tensor_inference.h"

#include <algorithm>

namespace fastmon {

struct TensorInference::State {
  TensorResult result;
};

TensorInference::TensorInference(const KernelTable& /*kernels*/) : state_(std::make_unique<State>()) {}

TensorInference::~TensorInference() = default;

void TensorInference::add(const Segment& segment) {
  RankMemory& memory = state_->result.memory;
  for (const Event& event : segment.events) {
    const auto* block = event.as<TensorMemory>();
    if (block == nullptr || block->allocated_bytes < 0) continue;
    memory.peak_allocated_bytes.value =
        std::max(memory.peak_allocated_bytes.value.value_or(0), block->allocated_bytes);
    memory.peak_reserved_bytes.value =
        std::max(memory.peak_reserved_bytes.value.value_or(0), block->reserved_bytes);
  }
}

bool TensorInference::wants_operands() const { return true; }

TensorResult TensorInference::result() const { return state_->result; }

}  // namespace fastmon
