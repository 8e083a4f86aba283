// What one rank's tensors show: its share of the model, and its memory.
#pragma once

#include <cstdint>

#include "analyzer/infer/figure.h"

namespace fastmon {

struct RankModel {
  Figure<int64_t> local, local_trainable;
};

struct RankMemory {
  Figure<int64_t> peak_allocated_bytes, peak_reserved_bytes, peak_device_bytes;
};

struct TensorResult {
  RankModel model;
  RankMemory memory;
};

}  // namespace fastmon
