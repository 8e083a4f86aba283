// Tells memory that grows from step to step from memory that only varies.
#pragma once

#include <optional>
#include <span>

#include "analyzer/infer/tensors/tensor_result.h"

namespace fastmon {

// `capacity_bytes` is what the allocator can have of the card; 0 where that is not known.
std::optional<Leak> find_leak(std::span<const StepTensors> steps, int64_t capacity_bytes);

}  // namespace fastmon
